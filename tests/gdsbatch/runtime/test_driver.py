"""Which CUDA extra is chosen, by the Makefile and in advice, against doubles of the driver."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from gdsbatch.runtime import driver

machines = pytest.mark.parametrize(
    ("label", "cuda", "capabilities", "extra"),
    [
        ("CUDA Version", "12.4", ["8.0"], "cuda12"),
        ("CUDA Version", "13.0", ["7.5"], "cuda13"),
        ("CUDA UMD Version", "13.3", ["12.0", "9.0"], "cuda13"),
        ("CUDA Version", "13.0", ["7.0"], "cuda12"),
        ("CUDA Version", "13.0", ["8.6", "6.1"], "cuda12"),
    ],
)


@machines
def test_the_advice(monkeypatch, label, cuda, capabilities, extra):
    def answering(value_of):
        return lambda answer, *arguments: setattr(answer._obj, "value", value_of(*arguments))

    major, minor = map(int, cuda.split("."))
    double = SimpleNamespace(
        cuDriverGetVersion=answering(lambda: 1000 * major + 10 * minor),
        cuDeviceGetCount=answering(lambda: len(capabilities)),
        cuDeviceGet=answering(lambda index: index),
        cuDeviceGetAttribute=answering(lambda part, n: int(capabilities[n].split(".")[part - 75])),
    )
    monkeypatch.setattr(driver, "_driver", lambda: double)
    assert f'".[{extra}]"' in driver.install_advice()


def installed_by_make(folder, script):
    if not shutil.which("make"):
        pytest.skip("it needs make")
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)
    (folder / "pyproject.toml").touch()
    line = "make", "--dry-run", "-f", Path(__file__).parents[3] / "Makefile", "demo"
    environment = {"PATH": f"{folder}:{os.environ['PATH']}"}
    printed = subprocess.check_output(line, cwd=folder, env=environment, text=True)
    return re.search(r'--editable "\.\[(.*)\]"', printed)[1]


@machines
def test_the_makefile(tmp_path, label, cuda, capabilities, extra):
    script = (
        f"case $1 in *compute_cap) printf '%s\\n' {' '.join(capabilities)};; "
        f"*) echo '| NVIDIA-SMI 610.1   KMD Version: 610.1   {label}: {cuda}  |';; esac"
    )
    assert installed_by_make(tmp_path, script) == f"plot,{extra}"


def test_the_makefile_without_a_driver(tmp_path):
    assert installed_by_make(tmp_path, "echo 'NVIDIA-SMI has failed'; exit 9") == "plot"
