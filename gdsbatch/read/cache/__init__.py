"""Caches of decoded data. If any part is removed or fails, the source is read instead."""
