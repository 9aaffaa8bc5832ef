"""Scans: frames, flats, darks, angles and geometry, from files or from arrays."""
