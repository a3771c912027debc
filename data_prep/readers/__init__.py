"""One reader per annotation format, and the file utilities that they share."""
