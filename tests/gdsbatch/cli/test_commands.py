import json
import os
import sys
import time

import pytest
from PIL import Image

from gdsbatch import InputError
from gdsbatch.cli.doctor import diagnose
from gdsbatch.runtime import device
from gdsbatch.runtime.sizes import format_size, parse_size
from gdsbatch.transport import gds as support
from tests.truth import run

WORKS = {"gpu": "A GPU", "batch_works": True, "file_system": "ext4"}


@pytest.mark.parametrize(
    ("findings", "has_route", "mode", "words"),
    [
        (WORKS | {"dma": {"read": ["batch"]}}, True, "direct", "works here"),
        (WORKS | {"dma": {"read": ["plain"], "write": []}}, True, "direct", "not writing"),
        (WORKS | {"dma": {"read": []}}, False, "compat", "nvidia_fs"),
        (WORKS | {"dma": {"read": []}}, True, "compat", "gdscheck"),
        (WORKS | {"dma": {"read": []}, "file_system": "zfs"}, True, "compat", "zfs"),
        (WORKS, True, "unknown", "crashed"),
        ({"gpu": "A GPU", "problem": "udev has no record"}, True, "off", "udev"),
        ({"gpu": "A GPU", "step": "opening the driver"}, True, "off", "crashed while opening"),
        ({"timed_out": 20, "step": "opening the driver"}, True, "unknown", "20 s, while opening"),
    ],
)
def test_the_doctor_names_the_cause(findings, has_route, mode, words):
    found, verdict, advice = diagnose(findings, has_route)
    assert found == mode
    assert words in verdict + advice


def test_the_doctor_outlives_a_probe_that_hangs(tmp_path, monkeypatch):
    stuck = tmp_path / "python"
    stuck.write_text('#!/bin/sh\necho \'{"step": "opening"}\'\nexec sleep 1000\n')
    stuck.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(stuck))
    began = time.monotonic()
    assert support.run_probe(tmp_path, "cuda", 1) == {"step": "opening", "timed_out": 1}
    assert time.monotonic() - began < 200


def test_the_doctor_without_a_gpu(tmp_path, monkeypatch, command):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = command("gdsbatch", "doctor", tmp_path)
    assert done.returncode == 0
    assert "does not work here" in done.stdout
    assert "none is visible" in done.stdout
    assert command("gdsbatch", "doctor", tmp_path / "absent").returncode == 2


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["cuda-cufile"], indirect=True)
def test_the_doctor_reads_through_real_cufile(tmp_path, route):
    found = json.loads(
        run("gdsbatch", "doctor", tmp_path, "--json", "--timeout", 90, cwd=tmp_path).stdout
    )
    assert found["batch_works"]
    assert found["step"] == "done"
    assert found["gds"] in (("direct", "compat") if support.has_dma_route() else ("compat",))
    assert not list(tmp_path.iterdir())


def test_bench_measures_and_plots(tmp_path, route, command):
    flags = "--size", "1MiB", "--device", route["device"], "--engine", route["engine"], "--json"
    done = command("gdsbatch", "bench", tmp_path, *flags, "--plot", tmp_path / "a.png")
    rows = json.loads(done.stdout)["measurements"]
    assert [row["request_bytes"] for row in rows] == [4096 * 4**n for n in range(5)]
    assert Image.open(tmp_path / "a.png").format == "PNG"
    assert [file.name for file in tmp_path.iterdir()] == ["a.png"]


def test_verbose_logs_the_engine_and_the_staging(tmp_path, command):
    arguments = "gdsbatch", "bench", tmp_path, "--size", "4KiB", "--device", "cpu"
    log = command(*arguments, "--verbose").stderr
    assert "posix engine for" in log
    assert "staging buffers on cpu" in log
    assert command(*arguments).stderr == ""


def test_help_imports_neither_numpy_nor_logging():
    done = run("gdsbatch", "--help", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "logging"}


def test_a_visible_gpu_that_cannot_be_used_is_reported(monkeypatch):
    monkeypatch.setattr(device, "gpu_count", lambda: 1)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(UserWarning, match=r'cupy.*pip install "\.\[cuda1[23]\]"'):
        assert device.choose_device("auto") == device.CPU
    with pytest.raises(InputError, match="cannot be used"):
        device.choose_device("cuda")


def test_free_memory_honours_the_tightest_cgroup(tmp_path):
    for name, text in {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "5000000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 1000000\nfile 3000000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert device._free_host_memory(tmp_path) == 4000000


def test_sizes_as_people_write_them():
    texts = "8GiB", "8 gib", "8G", "8GB", "1.5MiB", "4096", 4096, 2e9
    expected = [8 << 30] * 3 + [8 * 10**9, 3 << 19, 4096, 4096, 2 * 10**9]
    assert [parse_size(text) for text in texts] == expected
    assert all(n <= parse_size(format_size(n)) <= 1.1 * n for n in (1, 1025, 10**6 + 1, 7**14))
    for bad in ("", "-1G", "0", "8 gigs", True, float("nan")):
        with pytest.raises(InputError):
            parse_size(bad)
