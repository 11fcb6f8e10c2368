"""Linear sensing operators, each for numpy arrays and torch tensors alike."""
