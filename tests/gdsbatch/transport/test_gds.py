"""Finding where GPUDirect Storage gives DMA, and using it there, against a double of cuFile."""

import os
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import gdsbatch
from gdsbatch.cli import doctor
from gdsbatch.read.fetcher import Fetcher
from gdsbatch.runtime.device import CPU, Device
from gdsbatch.runtime.files import File
from gdsbatch.runtime.sizes import MIB
from gdsbatch.transport import engines, gds, probe
from gdsbatch.transport.engines import choose_engine, lane_name
from tests.arrays import noise
from tests.truth import read_volume

GPU, KINDS = Device(0), ["batch", "plain"]
VALUES = noise((64, 128, 512))
ROUTE = {"device": "cpu", "engine": "cufile", "memory_limit": "16MiB"}


def give_statistics(library, with_dma):
    """Make the double count transfers as DMA for these pairs of direction and kind of call."""
    counted = Counter()

    def count(opcode, offset, size):
        kind = "plain" if library.submitted[-1] == "plain" else "batch"
        counted[kind, opcode] += (("read", "write")[opcode], kind) in with_dma

    def statistics():
        batches = SimpleNamespace(ok=counted["batch", 0] + counted["batch", 1])
        basic = SimpleNamespace(batch_nvfs_submit_ops=batches, batch_p2p_submit_ops=batches)
        reads, writes = ([counted["plain", opcode]] for opcode in (0, 1))
        gpus = SimpleNamespace(
            n_nvfs_reads=reads, n_nvfs_writes=writes, n_p2p_reads=[0], n_p2p_writes=[0]
        )
        return SimpleNamespace(ptr=0, detailed=SimpleNamespace(basic=basic), per_gpu_stats=gpus)

    library.fault, library.StatsLevel3 = count, statistics
    library.set_stats_level = library.stats_start = library.get_stats_l3 = lambda *_: None


def probed(library, folder):
    steps = probe.try_transfers(library, CPU, folder)
    return {key: value for findings in steps for key, value in findings.items()}


@pytest.mark.parametrize(
    "dma",
    [
        {"read": KINDS, "write": KINDS},
        {"read": ["plain"], "write": ["plain"]},
        {"read": KINDS, "write": []},
        {"read": [], "write": []},
    ],
)
def test_the_probe_tries_each_direction_and_kind_of_call(tmp_path, cufile_double, dma):
    give_statistics(cufile_double, {(way, kind) for way, kinds in dma.items() for kind in kinds})
    found = probed(cufile_double, tmp_path)
    assert (found["dma"], found["batch_works"], found["step"]) == (dma, True, "done")
    # A buffer must be deregistered before it is freed.
    assert not cufile_double.buffers
    assert not cufile_double.files
    assert not os.listdir(tmp_path)


def test_the_probe_never_writes_to_a_file_that_is_not_its_own(tmp_path, cufile_double, monkeypatch):
    VALUES.tofile(tmp_path / "scan.raw")
    give_statistics(cufile_double, {("read", "batch")})
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert probed(cufile_double, tmp_path)["dma"] == {"read": ["batch"]}
    assert not cufile_double.moved["write"]


def test_without_statistics_dma_is_what_works_with_compatibility_mode_off(
    tmp_path, cufile_double, monkeypatch
):
    def child(path, device, seconds, **environment):
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            # Here batches need compatibility mode. Plain reads are DMA, but cuFile still sends
            # plain writes through the host.
            cufile_double.fault = lambda opcode, *_: (
                (64, 0) if environment and cufile_double.submitted[-1] != "plain" else None
            )
            patch.setattr(probe, "_bytes_through_the_host", lambda: cufile_double.moved["write"])
            return probed(cufile_double, path)

    monkeypatch.setattr(gds, "_run_child", child)
    monkeypatch.setattr(gds, "has_dma_route", lambda: True)
    assert gds.run_probe(tmp_path, "cuda")["dma"] == {"read": ["plain"], "write": []}


@pytest.fixture
def answers(tmp_path, monkeypatch):
    """What the probes will find, in turn."""
    answers = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(gds, "_run_child", lambda *_: {"device": "cuda:0"} | answers.pop(0))
    monkeypatch.setattr(gds, "_unanswered", set())
    monkeypatch.setattr(gds, "is_in_memory", lambda path: False)
    monkeypatch.setattr(gds, "has_dma_route", lambda: True)
    return answers


def test_each_direction_gets_the_calls_that_have_dma_from_one_probe(tmp_path, answers):
    answers.append({"dma": {"read": ["plain"], "write": []}})
    lanes = [lane_name("auto", GPU, tmp_path, write) for write in (False, True)]
    assert lanes == ["cufile-plain", "posix"]
    modes = [gds.gds_mode(name, GPU, tmp_path) for name in ("kvikio", "cufile", "posix")]
    assert modes == ["direct", "direct", "off"]
    assert gds.gds_mode("cufile", GPU, tmp_path, write=True) == "compat"
    assert choose_engine("auto", CPU, tmp_path) == "posix"


def test_a_time_out_is_not_kept_and_the_doctor_refreshes_an_answer(tmp_path, answers):
    answers += [{"timed_out": 30}, {"dma": {"read": []}}]
    assert [gds.gds_mode("cufile", GPU, tmp_path) for _ in range(2)] == ["unknown"] * 2
    # As in the next process.
    gds._unanswered.clear()
    assert [gds.gds_mode("cufile", GPU, tmp_path) for _ in range(2)] == ["compat"] * 2
    answers.append({"dma": {"read": KINDS}, "kvikio": True, "batch_works": True})
    assert doctor.examine(tmp_path, "cuda", 9)["direct_engines"] == ["cufile", "kvikio"]
    assert lane_name("auto", GPU, tmp_path, write=False) == "cufile"


def round_trip(path):
    with gdsbatch.create(path, VALUES.shape, VALUES.dtype, **ROUTE) as volume:
        volume[:] = VALUES
    np.testing.assert_array_equal(read_volume(path), VALUES)
    with gdsbatch.open(path, **ROUTE) as array:
        np.testing.assert_array_equal(list(array), VALUES)
        assert array.engine == "cufile"


def test_plain_calls_are_used_where_batches_get_no_dma(tmp_path, cufile_double, monkeypatch):
    monkeypatch.setattr(engines, "dma_calls", lambda *_: ["plain"])
    round_trip(tmp_path / "a.h5")
    assert set(cufile_double.submitted) == {"plain"}
    assert min(cufile_double.eligible[way] for way in ("read", "write")) >= VALUES.nbytes


@pytest.mark.parametrize(("bar1", "has_dma"), [(4 * MIB, True), (0, False)])
def test_staging_makes_do_with_the_buffers_that_fit_bar1(tmp_path, cufile_double, bar1, has_dma):
    cufile_double.bar1 = bar1
    round_trip(tmp_path / "a.h5")
    assert (cufile_double.eligible == cufile_double.moved) == has_dma
    assert not cufile_double.buffers


def test_warming_up_does_not_wait_for_buffers_that_do_not_fit_bar1(tmp_path, cufile_double):
    VALUES.tofile(tmp_path / "a.raw")
    cufile_double.bar1, file = 2 * MIB, File.at(tmp_path / "a.raw")
    with closing(Fetcher([file], CPU, "cufile", MIB, 4)) as fetcher:
        fetcher.warm_up(file)
        assert list(cufile_double.buffers.values()) == [MIB, MIB]
