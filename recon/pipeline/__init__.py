"""Fitting a reconstruction into a memory limit, and streaming it."""
