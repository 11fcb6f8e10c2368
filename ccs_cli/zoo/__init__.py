"""Other networks: the published ones, users' own, and our earlier ones."""
