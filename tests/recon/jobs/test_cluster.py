"""Jobs shared on a real Dask cluster, on loopback."""

import json
import logging
import os
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import recon
from gdsbatch import Error, InputError, StorageError
from gdsbatch.formats.volumes.base import Description
from gdsbatch.runtime.device import CPU
from gdsbatch.write import publishing as output
from gdsbatch.write.writers import attach
from gdsbatch.write.writers.base import Share
from recon import Step
from recon.jobs import cluster
from recon.jobs.cluster import connected
from tests.events import wait_until
from tests.truth import OUTPUTS, counts_scan, read_volume, relative_error, run, write_scan

OPTIONS = {"center": 33.25, "device": "cpu", "memory_limit": "64MiB"}
CONE = {"source_to_axis": 300, "source_to_detector": 600, "pixel_size": 1, "angles": "0:360"}


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    datasets = counts_scan(rows=61, dtype="u2")
    return write_scan(tmp_path_factory.mktemp("scan") / "scan.h5", **datasets)


@pytest.fixture(scope="module")
def expected(scan):
    return recon.reconstruct(scan, **OPTIONS).volume


@pytest.fixture(scope="module")
def client(children):
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": children.get_start_method()}),
        LocalCluster(n_workers=2, silence_logs=logging.CRITICAL, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        CONE | {"slices": "3:58"},
        {"dtype": "uint8", "size": 301, "center": None, "slices": "20:37"},
    ],
)
def test_the_result_equals_one_processs(scan, client, tmp_path, name, options):
    alone = recon.reconstruct(scan, tmp_path / f"one-{name}", **OPTIONS | options)
    shared = recon.reconstruct(scan, tmp_path / name, client=client, **OPTIONS | options)
    assert relative_error(read_volume(tmp_path / name), read_volume(Path(alone.output))) < 1e-5
    for key in ("center", "output_range", "clipped_fraction", "warnings", "device", "algorithm"):
        assert getattr(shared, key) == getattr(alone, key)
    assert len(list(tmp_path.iterdir())) == 2


def test_workers_compress_their_own_slices(scan, expected, client, tmp_path):
    recon.reconstruct(scan, tmp_path / "a.zarr", client=client, compress=True, **OPTIONS)
    assert relative_error(read_volume(tmp_path / "a.zarr"), expected) < 1e-5


def test_a_worker_is_killed_and_another_joins(scan, expected, client, tmp_path):
    log = tmp_path / "log"
    log.touch()

    def note(block, rows):
        with open(log, "a") as file:
            print(os.getpid(), rows.start, file=file)
        # The job cannot end before a new worker has had a share.
        while rows.start > 20 and len(set(log.read_text().split()[::2])) < 3:
            time.sleep(0.02)
        return block

    def waiting():
        return [pid for pid, row in map(str.split, log.read_text().splitlines()) if int(row) > 20]

    def meddle():
        wait_until(lambda: len(set(waiting())) == 2)
        os.kill(int(waiting()[-1]), signal.SIGKILL)
        client.cluster.scale(3)

    meddler = threading.Thread(target=meddle)
    meddler.start()
    recon.reconstruct(scan, tmp_path / "out.tif", client=client, steps=[Step(note)], **OPTIONS)
    meddler.join()
    client.cluster.scale(2)
    assert max(Counter(log.read_text().split()[1::2]).values()) > 1
    assert relative_error(read_volume(tmp_path / "out.tif"), expected) < 1e-5


def test_what_workers_began_one_process_ends(scan, expected, client, tmp_path):
    journal, is_failing = tmp_path / "out.npy.journal", [True]

    def fail(block, rows):
        if is_failing[0] and rows.stop > 60:
            while not json.loads(journal.read_text())["done"]:
                time.sleep(0.002)
            raise StorageError("the disk has gone")
        return block

    with pytest.raises(StorageError, match="the disk has gone"):
        recon.reconstruct(scan, tmp_path / "out.npy", client=client, steps=[Step(fail)], **OPTIONS)
    assert journal.exists()
    is_failing[0] = False
    with pytest.warns(UserWarning, match="'is_failing' has changed"):
        result = recon.reconstruct(scan, tmp_path / "out.npy", steps=[Step(fail)], **OPTIONS)
    assert 0 < result.slices_resumed < 61
    assert relative_error(read_volume(tmp_path / "out.npy"), expected) < 1e-5


@pytest.fixture
def queued(children):
    """A client whose cluster has no worker yet, as when Slurm has not started them."""
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": children.get_start_method()}),
        LocalCluster(n_workers=0, silence_logs=logging.CRITICAL, **settings) as empty,
        Client(empty.scheduler_address, set_as_default=False) as client,
    ):
        yield client, empty


def test_a_job_with_no_worker_says_so_and_ends(scan, queued, tmp_path, monkeypatch):
    monkeypatch.setenv("GDSBATCH_WORKER_WAIT", "0.6")
    monkeypatch.setattr(cluster, "_SILENT_SECONDS", -1)
    with (
        pytest.warns(UserWarning, match="no worker; waiting up to 0.6 s"),
        pytest.raises(Error, match=r"no worker for 0\.6 s.*walltime"),
    ):
        recon.reconstruct(scan, tmp_path / "out.h5", client=queued[0], strict=True, **OPTIONS)
    assert not list(tmp_path.iterdir())


def test_tasks_are_cut_for_workers_that_come_late(scan, expected, queued, tmp_path, monkeypatch):
    (client, empty), sizes, submit = queued, [], cluster.Workers._submit

    def noting(workers, shared, slices):
        sizes.append(len(slices))
        # Four tasks are ready for the first workers, and then they all come.
        if len(sizes) == 4:
            empty.scale(4)
            client.wait_for_workers(4)
        return submit(workers, shared, slices)

    monkeypatch.setattr(cluster.Workers, "_submit", noting)
    result = recon.reconstruct(scan, tmp_path / "out.h5", client=client, **OPTIONS)
    assert (sizes[:4], max(sizes[4:]), sum(sizes), result.warnings) == ([4] * 4, 2, 61, [])
    assert relative_error(read_volume(tmp_path / "out.h5"), expected) < 1e-5


def test_a_batch_on_a_named_scheduler(scan, expected, client, tmp_path, command):
    flags = "--center", 33.25, "--device", "cpu", "--scheduler", client.scheduler.address
    done = command("recon", "batch", scan, "-o", tmp_path, *flags)
    assert done.returncode == 0, done.stderr
    assert relative_error(read_volume(tmp_path / "scan.h5"), expected) < 1e-5


def test_local_workers(scan, expected, tmp_path, device):
    flags = "--center", 33.25, "--device", device, "--workers", 2, "--json", "--quiet"
    done = run("recon", "run", scan, "-o", tmp_path / "out.h5", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["device"].startswith(device)
    assert relative_error(read_volume(tmp_path / "out.h5"), expected) < 1e-5


def test_a_local_cluster_listens_on_loopback_only():
    with connected({"workers": 1, "device": "cpu"}) as workers:
        workers.client.wait_for_workers(1)
        processes = psutil.Process(), *psutil.Process().children(recursive=True)
        sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_what_workers_cannot_do_is_refused(scan, client, tmp_path):
    arrays = recon.Scan(np.ones((9, 2, 8)), "0:180", values="transmission")
    with pytest.raises(InputError, match="must be in files"):
        recon.reconstruct(arrays, tmp_path / "out.h5", client=client, center=3)
    with pytest.raises(InputError, match="need an output path"):
        recon.reconstruct(scan, client=client)
    with pytest.raises(InputError, match="only one of"):
        recon.reconstruct(scan, tmp_path / "out.h5", client=client, workers=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("is_frozen_in_a_write", [False, True])
def test_a_late_worker_cannot_change_the_published_volume(
    tmp_path, monkeypatch, gated, name, is_frozen_in_a_write
):
    monkeypatch.setattr(output, "FROZEN_SECONDS", 0.05)
    values = np.random.default_rng(0).random((4, 64, 64), np.float32)
    out = output.PendingOutput(tmp_path / name, overwrite=False)
    out.take()
    places, permit = out.create(Description(values.shape, values.dtype)), out.permit()
    punctual, late = (attach(places, CPU, "posix", 1 << 20, Share(range(4), permit)) for _ in "ab")
    punctual.write(0, values)
    punctual.flush()
    punctual.close()
    if is_frozen_in_a_write:
        gated.holds = lambda entry: True
        late.write(0, values + 1)
        wait_until(lambda: gated.held)
        out.publish()
        gated.open_gate()
        late.wait()
    else:
        out.publish()
    with pytest.raises(StorageError, match="no valid write lease"):
        late.write(0, values + 2)
        late.flush()
    late.close()
    np.testing.assert_array_equal(read_volume(tmp_path / name), values)


@pytest.mark.parametrize("algorithm", ["sirt", "tv"])
def test_workers_share_only_slices_that_are_solved_apart(scan, client, tmp_path, algorithm):
    options = OPTIONS | {"algorithm": algorithm, "iterations": 3, "slices": "0:20"}
    alone = recon.reconstruct(scan, **options)
    shared = recon.reconstruct(scan, tmp_path / "out.h5", client=client, **options)
    assert relative_error(read_volume(tmp_path / "out.h5"), alone.volume) < 1e-5
    assert shared.residuals == pytest.approx(alone.residuals, rel=1e-4)
    assert any("one process is used" in note for note in shared.notes) == (algorithm == "tv")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("series", ["30:12", "90"])
def test_workers_share_a_series(scan, client, tmp_path, series):
    options = OPTIONS | {"series": series, "slices": "3:10"}
    recon.reconstruct(scan, tmp_path / "out.npy", client=client, **options)
    expected = recon.reconstruct(scan, **options).volume
    assert relative_error(np.load(tmp_path / "out.npy"), expected) < 1e-5
