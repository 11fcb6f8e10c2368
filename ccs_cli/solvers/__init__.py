"""Classical reconstruction for any block sensing operator."""
