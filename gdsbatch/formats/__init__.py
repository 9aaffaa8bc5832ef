"""A module for each file format, which finds where an array's bytes are stored."""
