"""Finding how a scan departs from its stated geometry, from the views alone.

fit.py is the method: a least-squares fit to three conditions that the views of a rigid sample meet,
those of common_lines.py, sinograms.py and neighbours.py. They are plain functions of arrays.

Three modules apply them to a scan: automatic.py finds its alignment, stated.py tries the movement
that its files state, and quick_check.py is the much cheaper look that every run takes.
"""
