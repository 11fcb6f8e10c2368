"""Reading and writing ordinary image files."""
