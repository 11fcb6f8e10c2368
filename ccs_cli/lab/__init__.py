"""A laboratory's readings: importing, checking and exporting them, and acquiring them live."""
