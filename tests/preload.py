"""What the fork server does once, so that the processes it starts need not. It uses no GPU."""

import gc
import tempfile

import distributed  # noqa: F401
import pytest  # noqa: F401
import zarr  # noqa: F401

import recon
import recon.app.cli
import tests.commands
import tests.doubles
import tests.truth

# Numba's start and the loading of its compiled loops take longer than a test's whole job.
with tempfile.TemporaryDirectory() as folder:
    scan = tests.truth.write_scan(f"{folder}/scan.h5", **tests.truth.counts_scan(dtype="u2"))
    for name in tests.truth.OUTPUTS:
        recon.reconstruct(scan, f"{folder}/{name}", center=33.25, device="cpu", quiet=True)
gc.freeze()
