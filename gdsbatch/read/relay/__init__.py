"""Reads requested by running GPU kernels. The host relays the requests to the storage."""
