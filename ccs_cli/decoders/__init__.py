"""How a picture is brought back from its measurements."""
