"""Corrections: plain functions of float32 blocks of (views, rows, columns), NumPy or CuPy."""
