"""Arrays of numbers in the files of numpy, MATLAB, spreadsheets and torch."""
