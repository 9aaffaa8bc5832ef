"""A scan with enough rows to stop a job in, and its volume."""

import shutil
from pathlib import Path

import pytest

import recon
from tests.recon.jobs.stopping import OPTIONS, ROOMY, ROWS
from tests.truth import counts_scan, write_scan


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    datasets = counts_scan(views=40, rows=ROWS, columns=33, center=16.25, dtype="u2")
    return write_scan(tmp_path_factory.mktemp("scan") / "scan.h5", **datasets)


@pytest.fixture
def scan(original, tmp_path):
    return Path(shutil.copy(original, tmp_path))


@pytest.fixture(scope="module")
def expected(original):
    return recon.reconstruct(original, **OPTIONS | ROOMY).volume
