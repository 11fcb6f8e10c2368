"""The codec behind the Python API."""
