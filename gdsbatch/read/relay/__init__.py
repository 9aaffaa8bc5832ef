"""Reads that kernels ask for themselves, and that the host relays to the storage."""
