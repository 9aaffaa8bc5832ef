"""Whether a scan is what it is said to be. docs/checks.md lists the warnings.

`flats.py` judges the flats and darks before any view is read. While the views stream past,
`measuring.py` notes a few numbers for each view and row in the job's `DamageLog`. `views.py` judges
from that log at the end, so that slabs, workers and resuming do not change what is said.
"""
