"""What the fork server does once, so that the processes it starts need not. It uses no GPU."""

import gc

import distributed  # noqa: F401
import numpy as np
import pytest  # noqa: F401
import zarr  # noqa: F401

import recon
import recon.app.cli
import tests.commands
import tests.truth  # noqa: F401

# Numba's start and the loading of its compiled loops take longer than a test's whole job.
recon.fbp(np.zeros((8, 2, 8), "f4"), "0:180", center=3.5, device="cpu")
gc.freeze()
