"""A scan that is not what it is said to be gives the right volume, or a warning of that cause."""

import numpy as np
import pytest

import recon
from gdsbatch import InputError
from gdsbatch.runtime.sizes import parse_size
from recon.pipeline.checks import check_finished
from recon.pipeline.request import open_request
from recon.pipeline.resolving import resolve
from recon.prepare.damage import DamageLog
from recon.prepare.plausibility.measuring import Measurements
from recon.prepare.revisions import check_not_mixed, revisions_of
from recon.scans.selection import select
from recon.settings.messages import Messages
from tests.commands import limit_named_by, refusal
from tests.recon.prepare.sound_scans import false_alarms
from tests.truth import half_turn, relative_error, sinogram

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ANGLES, ROWS, COLUMNS, DARK = half_turn(60), 4, 90, 100
SAMPLE = ((0.1, 0.05, 0.6, 0.35, 20, 1.0), (-0.2, -0.1, 0.15, 0.1, 0, 1.5))
LINES = sinogram(ANGLES, COLUMNS, ellipses=SAMPLE)[:, None] * np.linspace(0.6, 1, ROWS)[:, None]
LIGHT = np.exp(-LINES)
NOISE = np.random.default_rng(0).normal(0, 0.004, LINES.shape)
BEAM = 40000 * np.random.default_rng(1).uniform(0.7, 1, (ROWS, COLUMNS))


def counts(light, dtype="u2"):
    return np.rint(DARK + BEAM * light).astype(dtype)


FLATS, DARKS = counts(np.ones((5, 1, 1))), counts(np.zeros((2, 1, 1)))


def scan_of(views, flats=FLATS, darks=DARKS):
    return recon.Scan(views, ANGLES, flats=flats, darks=darks, center=44.5)


def run(scan, device="cpu", **options):
    return recon.reconstruct(scan, device=device, quiet=True, **options)


def said_of(values, kind, device="cpu", **options):
    scan = recon.Scan(values.astype("f4"), ANGLES, values=kind, center=44.5)
    return run(scan, device, **options).warnings


def only(warnings, *words):
    assert len(warnings) == 1, warnings
    assert all(word in warnings[0] for word in words), warnings


@pytest.fixture(scope="module")
def clean():
    result = run(scan_of(counts(LIGHT)))
    assert not result.warnings
    return result.volume


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda light: light, "attenuation", ["logarithm is missing", '"transmission"']),
        (lambda light: 3000 * light, "attenuation", ["logarithm is missing", '"counts"']),
        (lambda light: -np.log(light), "transmission", ["twice", '"attenuation"']),
        (lambda light: -np.log(-np.log(light)), "attenuation", ["twice"]),
        (np.log, "attenuation", ["wrong sign"]),
        (lambda light: -np.log(3000 * light), "attenuation", ["-8.01, not 0"]),
        (lambda light: 1 / light, "transmission", ["inverted"]),
        (lambda light: 100 * light, "transmission", ["scale", "flat_value=100"]),
        (lambda light: 65535 * light, "transmission", ["scale", "flat_value=655"]),
    ],
)
def test_values_of_another_kind_are_named(make, kind, words, noise):
    with np.errstate(all="ignore"):
        only(said_of(make(LIGHT + noise * NOISE), kind), *words)


def test_values_of_the_right_kind_give_no_warning(device):
    assert not said_of(LIGHT + NOISE, "transmission", device)
    assert not said_of(LINES + NOISE, "attenuation", device)
    assert not said_of(500 * (LINES + NOISE), "attenuation", device)


@pytest.mark.parametrize(("factor", "word"), [(1.4, "brighter"), (0.5, "dimmer")])
def test_another_exposure_is_named_and_air_columns_correct_it(clean, device, factor, word):
    scan = scan_of(counts(factor * LIGHT))
    only(run(scan, device).warnings, f"{word} than the flats ({factor} times", "exposure")
    result = run(scan, device, air_columns="0:4")
    assert not result.warnings
    assert relative_error(result.volume, clean) < 1e-3


def test_only_a_sample_that_reaches_the_edges_is_said_to_be_too_wide(device):
    only(run(scan_of(counts(LIGHT)), device, columns="30:60").warnings, "wider than the view")
    only(run(scan_of(counts(0.85 * LIGHT**0.2)), device).warnings, "beam has faded")


@pytest.mark.gpu_quick
def test_stated_exposures_are_applied(clean, device):
    of_views, of_flats = np.linspace(1.5, 0.6, 60), np.array([0.5, 0.5, 0.1, 0.4, 0.6])
    scan = scan_of(counts(of_views[:, None, None] * LIGHT), counts(of_flats[:, None, None]))
    assert not revisions_of(select(scan, {}, Messages()))
    for stack, times in ((scan._projections, of_views), (scan._flats[0], of_flats)):
        stack.lighting = {"exposure time": times}
    result = run(scan, device)
    assert relative_error(result.volume, clean) < 1e-3
    assert not result.warnings
    assert any("exposures" in note for note in result.notes)
    only(list(revisions_of(select(scan, {}, Messages()))), "exposures")


@pytest.mark.parametrize("in_flats", [False, True])
@pytest.mark.parametrize(
    ("dtype", "mark"), [("u4", 2**32 - 1), ("i4", -1), ("i4", -2), ("u2", 65535), ("f4", -1)]
)
def test_a_detectors_marks_are_interpolated(device, dtype, mark, in_flats):
    views, flats, gap = counts(LIGHT, dtype), FLATS.astype(dtype), np.s_[:, :, 50:52]
    views[gap] = mark
    if in_flats:
        flats[gap] = mark
    light = LIGHT.copy()
    light[gap] = light[:, :, [49]] + np.diff(light[:, :, [49, 52]]) * [1 / 3, 2 / 3]
    result = run(scan_of(views, flats), device)
    assert relative_error(result.volume, run(scan_of(counts(light))).volume) < 1e-3
    only(result.warnings, "8 detector pixels" if in_flats else "480 pixels", "mark")


@pytest.mark.parametrize("flats", [FLATS, FLATS.view("i2")], ids=["views", "both"])
def test_unsigned_counts_stored_as_signed_are_restored(clean, device, flats):
    result = run(scan_of(counts(LIGHT).view("i2"), flats), device)
    assert relative_error(result.volume, clean) < 1e-4
    assert not result.warnings
    only(result.notes, "stored as signed")


def test_a_truly_negative_count_is_not_taken_for_a_wrapped_one(clean, device):
    views, flats = (np.rint(BEAM * each / 2).astype("i2") for each in (LIGHT, np.ones((2, 1, 1))))
    views[7, 1, 40] = flats[:, 2, 30] = -900
    result = run(scan_of(views, flats, None), device)
    assert np.abs(result.volume - clean).max() < 0.1 * clean.max()
    assert [each.split()[:2] for each in result.warnings] == [["1", "detector"], ["1", "pixels"]]
    assert not result.notes


@pytest.mark.parametrize("above", [0, 30])
@pytest.mark.parametrize("lost", [slice(20, 23), slice(0, 1), slice(15, 60)])
def test_views_that_hold_only_noise_are_named(device, lost, above):
    views = counts(LIGHT)
    views[lost] = np.rint(DARK + above + 1000 * NOISE[lost])
    words = f"({lost.start}:{lost.stop}) are blank", "`views=`"
    only(run(scan_of(views), device).warnings, *words)
    with np.errstate(all="ignore"):
        only(said_of(-np.log((views - DARKS[0].astype(float)) / BEAM), "attenuation"), *words)


def test_a_plate_seen_along_its_length_is_not_blank():
    lines = 0.4 / np.maximum(np.abs(np.cos(np.radians(ANGLES))), 0.15)
    views = counts(np.exp(-lines)[:, None, None])
    assert views.min() < 0.15 * views.max()
    assert not any("blank" in each for each in run(scan_of(views)).warnings)


def test_flats_that_show_the_sample_are_left_out_or_named(clean, device):
    flats = FLATS.copy()
    flats[2:] = counts(LIGHT[:3] ** 0.2)
    result = run(scan_of(counts(LIGHT), flats), device)
    only(result.warnings, "3 of 5 flat frames (2:5) show the sample")
    assert relative_error(result.volume, clean) < 1e-4
    only(run(scan_of(counts(LIGHT), counts(LIGHT[:1])), device).warnings, "flats show the sample")


@pytest.mark.parametrize("cone", [{}, {"source_to_axis": 99, "source_to_detector": 99}])
def test_what_is_said_does_not_depend_on_the_memory_limit(tmp_path, device, cone):
    views = counts(0.6 * LIGHT + NOISE)
    views[::7, 1, 33], views[5, 2] = 0, 0
    options = {"angles": "0:360", "pixel_size": 1, "device": device, "quiet": True, **cone}
    whole = recon.reconstruct(scan_of(views), **options)
    # The half turn is given as a full one. The least limit has no room for the check that says so.
    said = [each for each in whole.warnings if "their angles" not in each]
    assert len(said) == 3
    with pytest.raises(InputError) as refused:
        recon.reconstruct(scan_of(views), tmp_path / "a.npy", memory_limit=9999, **options)
    limit = parse_size(limit_named_by(refused.value))
    cut = recon.reconstruct(scan_of(views), tmp_path / "a.npy", memory_limit=limit, **options)
    assert [each for each in cut.warnings if "their angles" not in each] == said


def test_a_tall_scan_is_judged_alike_in_any_slabs_and_from_any_slice(tmp_path, device):
    tall = np.repeat(LIGHT, 25, axis=1)
    tall[9, 77, 40] = 0
    scan = recon.Scan(100 * tall.astype("f4"), ANGLES, values="transmission", center=44.5)
    options = {"device": device, "size": 8, "quiet": True}
    whole = recon.reconstruct(scan, **options).warnings
    assert [each.split()[:2] for each in whole] == [["1", "pixels"], ["the", "detector's"]]
    cut = recon.reconstruct(scan, tmp_path / "a.npy", memory_limit="600KiB", **options)
    assert cut.warnings == whole
    only(recon.reconstruct(scan, slices="0:1", **options).warnings, "flat_value=100")


def test_a_sound_slab_is_not_looked_at_on_the_host(monkeypatch, device):
    flats = FLATS.copy()
    flats[:, 1, 5] = DARK
    monkeypatch.delattr(Measurements, "_note_repairs")
    only(run(scan_of(counts(LIGHT), flats), device).warnings, "1 detector pixels")


def test_logs_merge_in_any_order_and_count_repeated_work_once():
    first, second, merged = DamageLog(), DamageLog(), DamageLog()
    first.note("mended", range(3), np.array([2, 0, 5]))
    second.note("mended", [2, 900], np.array([5, 1]))
    second.measure("level", np.array([4, 1]), np.array([-0.5, 0]))
    for log in (second, first, second):
        merged.merge(log.tallies())
    assert merged.tallies() == {"mended": {"0": 2, "2": 5, "900": 1}, "level": {"1": 0, "4": -0.5}}
    assert repr(merged.total("mended")) == "8"


def test_slices_that_are_not_finite_fail_the_job():
    request, context = open_request(scan_of(counts(LIGHT)), {"device": "cpu"}, Messages())
    context.damage.note("not finite", range(4), np.array([0, 7, 1, 0]))
    with refusal("8 values in slices 1:3 are not finite"):
        check_finished(resolve(request, context), context)


def test_a_revision_counts_only_where_its_method_is_used():
    def named(dtype="u2", **options):
        return list(revisions_of(select(scan_of(counts(LIGHT, dtype)), options, Messages())))

    assert named() == named("f4", rings="sorting", zingers=0.2) == []
    only(named(rings="all"), "ring removal")
    only(named("u4"), "marks")
    only(named("i2"), "signed")


def test_marks_are_not_interpolated_in_only_a_part_of_an_old_job():
    log = DamageLog()
    log.merge({"has values": {"0": True}})
    check_not_mixed(log, had_shadows=False)
    log.note("at top", [3], np.ones(1))
    with refusal("marks.*--restart"):
        check_not_mixed(log, had_shadows=False)


@pytest.mark.parametrize("seed", range(12))
def test_a_sound_scan_gives_no_false_alarm(seed):
    assert not false_alarms(seed, device="cpu")
