"""Caches of decoded data. Any part may vanish at any time; the source is then read instead."""
