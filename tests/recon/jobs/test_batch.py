import json
import os
import shutil
import threading

import numpy as np
import pytest
from PIL import Image

import recon
from gdsbatch import InputError
from gdsbatch.runtime.errors import as_flags
from gdsbatch.runtime.sizes import parse_size
from recon.jobs import identity
from recon.jobs.batch import report
from recon.jobs.batch.lists import entries_named, read_list
from recon.jobs.batch.runner import Batch
from recon.jobs.resumable import ResumableRun
from tests.commands import limit_named_by, refusal
from tests.events import wait_until
from tests.truth import OUTPUTS, counts_scan, read_volume, relative_error, write_scan

CENTERS = {"a": 31.5, "b é": 33.25, "=c+1": 34.0}


@pytest.fixture
def scans(tmp_path):
    (folder := tmp_path / "scans").mkdir()
    for name, center in CENTERS.items():
        write_scan(folder / f"{name}.h5", **counts_scan(center=center))
    return folder


def batch(scans, folder, suffix=".h5", **options):
    jobs = Batch(folder, suffix, options, lambda line: None)
    jobs.run(entries_named([f"{scans}/*.h5"]))
    return [row.status for row in jobs.rows], jobs


def test_a_bad_scan_is_reported_and_the_rest_go_on(scans, tmp_path, device, command):
    (scans / "aborted.h5").write_bytes((scans / "a.h5").read_bytes()[:30000])
    out = tmp_path / "out"
    done = command("recon", "batch", scans / "*.h5", "-o", out, "--device", device)
    assert done.returncode == 1
    assert "1 of 4 scans failed" in done.stderr
    assert "Traceback" not in done.stderr
    assert (done.stdout.count(" done "), done.stdout.count(" failed ")) == (3, 1)
    rows = {row["output"]: row for row in json.loads((out / "report.json").read_text())["scans"]}
    assert "truncated" in rows[str(out / "aborted.h5")]["error"]
    for name, center in CENTERS.items():
        row = rows[str(out / f"{name}.h5")]
        assert row["result"]["center"] == pytest.approx(center, abs=0.2)
        alone = recon.reconstruct(scans / f"{name}.h5", center=row["result"]["center"]).volume
        assert relative_error(read_volume(out / f"{name}.h5"), alone) < 1e-5
        assert row["thumbnail"] == str(out / f"{name}.png")


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_rerun_skips_what_was_finished_with_the_same_options(scans, tmp_path, name):
    out, suffix = tmp_path / "out", name.removeprefix("out")
    assert batch(scans, out, suffix)[0] == ["done"] * 3
    middle = read_volume(out / f"a{suffix}")[3]
    picture = np.array(Image.open(out / "a.png").convert("L").resize(middle.shape))
    assert np.corrcoef(picture.ravel(), middle.ravel())[0, 1] > 0.95
    shutil.copy(scans / "a.h5", scans / "d.h5")
    assert batch(scans, out, suffix, memory_limit=1 << 28)[0] == ["skipped"] * 3 + ["done"]
    statuses, jobs = batch(scans, out, suffix, filter="hann")
    assert statuses == ["failed"] * 4
    assert "--filter was ramp, and is now hann. --overwrite" in as_flags(jobs.rows[0].error)
    assert batch(scans, out, suffix, filter="hann", overwrite=True)[0] == ["done"] * 4
    assert batch(scans, out, suffix, filter="hann", overwrite=True)[0] == ["skipped"] * 4


def test_the_next_scan_is_read_while_this_one_is_written(scans, tmp_path, gated):
    overlapped = threading.Event()

    def holds(entry):
        is_next = os.readlink(f"/proc/self/fd/{entry.handle}") == str(scans / "a.h5")
        if is_next and any(each.write for each in gated.held):
            overlapped.set()
        return entry.write and not overlapped.is_set()

    gated.holds = holds
    assert batch(scans, tmp_path / "out", device="cpu", engine="posix")[0] == ["done"] * 3
    assert overlapped.is_set()


def test_a_volume_from_before_a_correction_is_kept_with_a_warning(scans, tmp_path, monkeypatch):
    out, options = tmp_path / "out", {"slices": slice(0, 1), "center": 32}
    batch(scans, out, **options)
    monkeypatch.setattr(identity, "revisions_of", lambda _: {"the edges are mended": 1})
    statuses, _ = batch(scans, out, **options)
    assert statuses == ["skipped"] * 3
    for row in json.loads((out / "report.json").read_text())["scans"]:
        (warning,) = row["result"]["warnings"]
        assert "the edges are mended" in warning and "--overwrite" in warning
    assert batch(scans, out, **options, strict=True)[0] == ["failed"] * 3
    assert batch(scans, out, **options, overwrite=True)[0] == ["done"] * 3
    statuses, jobs = batch(scans, out, **options, overwrite=True)
    assert (statuses, jobs.rows[0].result["warnings"]) == (["skipped"] * 3, [])


def test_the_limit_that_serves_one_scan_serves_a_batch(scans, tmp_path, monkeypatch):
    options = {"center": 32, "device": "cpu"}
    with pytest.raises(InputError) as refused:
        recon.reconstruct(scans / "a.h5", tmp_path / "a.h5", memory_limit="200KiB", **options)
    limit = parse_size(limit_named_by(refused.value))
    # Each scan is still being finished when the next one needs the memory.
    finish, wait, is_waited_for = ResumableRun.finish, Batch._wait, threading.Event()

    def slow_finish(run, computed):
        is_waited_for.wait()
        is_waited_for.clear()
        return finish(run, computed)

    def tell_and_wait(jobs):
        if jobs._finishing and not jobs._finishing.done():
            is_waited_for.set()
        wait(jobs)

    monkeypatch.setattr(ResumableRun, "finish", slow_finish)
    monkeypatch.setattr(Batch, "_wait", tell_and_wait)
    assert batch(scans, tmp_path / "out", memory_limit=limit, **options)[0] == ["done"] * 3


def test_the_report_is_saved_at_once_but_not_for_every_scan(tmp_path, monkeypatch):
    saved, save = [], report.write_whole
    monkeypatch.setattr(report, "_LEAST_REST", 3600)
    monkeypatch.setattr(report, "write_whole", lambda *a: (save(*a), saved.append(a[1])))
    entries = entries_named([f"{tmp_path}/absent-{n}.h5" for n in range(40)])

    def say(line):
        if "absent-20" in line:
            wait_until(lambda: saved)
        if "absent-30" in line:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Batch(tmp_path / "out", ".h5", {}, say).run(entries)
    assert len(saved) == 2
    rows = json.loads((tmp_path / "out/report.json").read_text())["scans"]
    assert [row["status"] for row in rows] == ["failed"] * 31 + ["waiting"] * 9


def test_an_impossible_name_fails_only_its_own_scan(scans, tmp_path, command):
    (scans / "loop.h5").symlink_to("loop.h5")
    latin = (scans / "a.h5").rename(scans / os.fsdecode(b"5\xb5m.h5"))
    names = scans / "loop.h5", scans / ("y" * 300 + ".h5"), latin
    done = command("recon", "batch", *names, "-o", tmp_path / "out", "--center", 31.5, "--json")
    rows = json.loads(done.stdout)["scans"]
    assert [row["status"] for row in rows] == ["failed", "failed", "done"]
    assert not any("Error" in row["error"] for row in rows[:2])


def test_a_thumbnail_from_memory_is_the_one_from_the_volume(scans, tmp_path):
    options = {"center": 32, "slices": slice(1, 6), "dtype": "uint16"}
    batch(scans, tmp_path / "out", "", **options)
    first = (tmp_path / "out/a.png").read_bytes()
    (tmp_path / "out/a.png").unlink()
    assert batch(scans, tmp_path / "out", "", **options)[0] == ["skipped"] * 3
    assert (tmp_path / "out/a.png").read_bytes() == first


def test_a_dry_run_gives_the_space_and_writes_nothing(scans, tmp_path, command):
    done = command(
        "recon", "batch", *scans.iterdir(), "-o", tmp_path / "out", "--dry-run", "--json"
    )
    assert json.loads(done.stdout)["space_needed"] == 3 * 6 * 65 * 65 * 4
    assert "space needed" in done.stderr
    assert not (tmp_path / "out").exists()


def test_colliding_names_are_caught_first(scans, tmp_path):
    with pytest.raises(InputError, match="would replace a scan"):
        batch(scans, scans)
    shutil.copy(scans / "a.h5", scans / "A.h5")
    with pytest.raises(InputError, match="would both be written"):
        batch(scans, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_row_beats_a_flag_which_beats_the_config(scans, tmp_path, command):
    (scans / "list.csv").write_text("scan,output,center\na.h5,first,30\na.h5,second,\n")
    (tmp_path / "all.toml").write_text("center = 32\nslices = '1:3'\n")
    flags = "--list", scans / "list.csv", "--config", tmp_path / "all.toml", "--center", 31
    done = command("recon", "batch", "-o", tmp_path / "out", *flags, "--format", "npy", "--json")
    results = [row["result"] for row in json.loads(done.stdout)["scans"]]
    assert [(each["center"], each["shape"][0]) for each in results] == [(30, 2), (31, 2)]
    assert np.load(tmp_path / "out/second.npy").shape == (2, 65, 65)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "scan,center,circle_mask,Notes\na.h5,31.5,true,cracked\nb é.h5,,\n"),
        ("a.csv", "\ufeffScan,Center,Circle-Mask\r\n\r\na.h5, 31.5 ,TRUE\r\nb é.h5\r\n,,\r\n"),
        ("a.csv", 'sep=;\n"scan";"center";"--circle-mask"\n"a.h5";"31,5";yes\nb é.h5;;\n'),
        ("a.txt", "Tuesday\ncenter\tfile\tcircle mask\n31.5\ta.h5\t1\n# later\n\tb é.h5\t"),
        ("a.toml", "[[scan]]\npath='a.h5'\ncenter=31.5\ncircle-mask=true\n[[scan]]\npath='b é.h5'"),
    ],
)
def test_lists_as_people_save_them(scans, name, text):
    (scans / name).write_bytes(text.encode())
    assert read_list(scans / name) == [
        (scans / "a.h5", "a", {"center": 31.5, "circle_mask": True}),
        (scans / "b é.h5", "b é", {}),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.h5,31\n", "no heading"),
        ("scan,center\na.h5,31,5\n", "line 2 has a value in a column with no heading"),
        ("scan,centre\na.h5,31\n", "line 2: centre is not an option.*center"),
        ("scan,center\n,31\n", "line 2 must name one scan"),
        ("scan,output\na.h5,../a\n", "plain name"),
        ("scan,center,Center\na.h5,1,2\n", "two columns"),
        ('scan\n"a.h5\n', "line 2"),
        ("scan\n*.nxs\n", "matches no scans"),
    ],
)
def test_a_faulty_list_names_its_fault(scans, text, message):
    (scans / "list.csv").write_text(text)
    with refusal(message):
        read_list(scans / "list.csv")
