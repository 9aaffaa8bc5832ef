"""Many scans in one warm process."""
