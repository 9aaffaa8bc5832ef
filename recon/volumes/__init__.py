"""Finished volumes: opening them, and making others from them."""
