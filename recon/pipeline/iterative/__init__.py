"""What an iterative method solves, and what it keeps meanwhile. ../iterating.py runs it."""
