"""Linear sensing operators that need numpy alone."""
