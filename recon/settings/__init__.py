"""Each option, defined once, and how it is read from keywords, flags and files."""
