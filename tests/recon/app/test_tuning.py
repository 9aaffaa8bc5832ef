"""The widget. `set_state` is how a browser's change reaches a control."""

import threading
import warnings

import numpy as np
import pytest

import gdsbatch
import recon
from tests.commands import refusal
from tests.truth import counts_scan, relative_error, write_scan

PHASE = {"phase": "paganin", "energy": 25, "pixel_size": "2um", "propagation_distance": 50}
DOUBLE = [recon.Step(lambda block, rows: 2 * block)]


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("scan") / "a.h5", **counts_scan(rows=24))


def assert_shows(tuner, scan, **options):
    volume = recon.reconstruct(scan, **options).volume
    assert relative_error(gdsbatch.to_numpy(tuner.image), volume[tuner.slice.value]) < 1e-4


def saved(tuner, folder):
    (folder / "tuned.toml").write_text(tuner.toml)
    return folder / "tuned.toml"


def widgets_in(box):
    return [box, *(each for child in getattr(box, "children", ()) for each in widgets_in(child))]


def text_of(tuner):
    values = (getattr(each, "value", None) for each in widgets_in(tuner._box))
    return " ".join(value for value in values if isinstance(value, str))


def test_the_widget_hands_back_the_settings_of_its_image(scan, tmp_path, device):
    tuner = recon.tune(scan, sliders={"delta_beta": "10:50:10"}, device=device, **PHASE)
    assert tuner.options["center"] == pytest.approx(33.25, abs=0.2)
    before = tuner.picture.value
    tuner.controls["center"].value = 35.5
    tuner.controls["filter"].value = "hann"
    tuner.controls["delta_beta"].value = 20
    tuner.slice.value = 7
    assert tuner.picture.value != before
    assert (tuner.options["center"], tuner.options["delta_beta"]) == (35.5, 20)
    assert_shows(tuner, scan, **tuner.options)
    assert_shows(tuner, scan, config=saved(tuner, tmp_path))


@pytest.mark.parametrize(
    "angles", ["10:190", slice(10, 190), range(10, 190, 2), [*np.arange(10, 190, 2, dtype="f4")]]
)
def test_what_the_scan_was_opened_with_is_kept(scan, tmp_path, monkeypatch, angles):
    monkeypatch.chdir(tmp_path)
    np.save("flats.npy", 1.01 * counts_scan(rows=24)["data_white"])
    given = {"angles": angles, "flats": "flats.npy", "pixel_size": "3um", "reverse_angles": True}
    tuner = recon.tune(recon.open_scan(scan, **given), center=33.25, pixel_size="5um")
    assert_shows(tuner, scan, **tuner.options)
    (tmp_path / "elsewhere").mkdir()
    assert_shows(tuner, scan, config=saved(tuner, tmp_path / "elsewhere"))


def test_steps_are_kept_and_a_settings_file_asks_for_them(scan, tmp_path, command):
    tuner = recon.tune(scan, center=33.25, steps=DOUBLE)
    assert_shows(tuner, scan, **tuner.options)
    assert_shows(tuner, scan, config=(config := saved(tuner, tmp_path)), steps=DOUBLE)
    with refusal("made with steps"):
        recon.reconstruct(scan, config=config)
    done = command("recon", "run", scan, "-o", tmp_path / "b.h5", "--config", config)
    assert (done.returncode, "made with steps" in done.stderr) == (2, True)
    assert recon.open_scan(scan, config=config).views == 90


def test_frames_in_memory_are_kept_and_a_settings_file_asks_for_them(scan, tmp_path):
    flats = 1.01 * counts_scan(rows=24)["data_white"]
    opened = recon.open_scan(scan, flats=flats)
    tuner = recon.tune(opened, center=33.25)
    assert_shows(tuner, scan, **tuner.options)
    assert_shows(tuner, opened, config=(config := saved(tuner, tmp_path)))
    assert_shows(tuner, scan, config=config, flats=flats)
    with refusal("made with flats"):
        recon.reconstruct(scan, config=config)


def test_during_a_redraw_it_looks_busy_and_takes_the_latest_value(scan, device):
    has_begun, may_end, drawn = threading.Event(), threading.Event(), []

    def slow(block, rows):
        drawn.append(rows)
        has_begun.set()
        assert may_end.wait(60)
        return block

    may_end.set()
    tuner = recon.tune(
        scan, center=33, steps=[recon.Step(slow)], sliders={"pad": [0, 1]}, device=device
    )
    assert not any(getattr(each, "continuous_update", False) for each in widgets_in(tuner._box))
    (slider,) = (each for each in widgets_in(tuner._box) if type(each).__name__ == "FloatSlider")
    has_begun.clear()
    may_end.clear()
    slider.set_state({"value": 30.0})
    assert has_begun.wait(60)
    for center in (31.0, 32.0, 34.25):
        slider.set_state({"value": center})
    assert "Reconstructing" in text_of(tuner)
    assert tuner.options["center"] == 34.25
    may_end.set()
    assert_shows(tuner, scan, center=34.25, pad=1)
    assert "Reconstructing" not in text_of(tuner)
    assert len(drawn) == 3


def test_a_typed_centre_is_not_clamped_and_a_wrong_one_is_refused(scan):
    tuner = recon.tune(scan, center=10)
    (slider,) = (each for each in widgets_in(tuner._box) if type(each).__name__ == "FloatSlider")
    for center in (55.13, 2.5):
        tuner.controls["center"].set_state({"value": center})
        assert tuner.options["center"] == slider.value == center
        assert_shows(tuner, scan, center=center)
    tuner.controls["center"].value = 900
    assert "outside columns" in text_of(tuner)
    assert tuner.picture.layout.visibility == "hidden"
    tuner.controls["center"].value = 33
    assert "outside columns" not in text_of(tuner)
    assert tuner.picture.layout.visibility is None


def test_an_unsure_centre_is_shown_on_every_picture():
    noise = np.random.default_rng(0).random((60, 2, 48), "f4")
    tuner = recon.tune(recon.Scan(noise, "0:180", values="attenuation"))
    assert "is unsure" in text_of(tuner)
    tuner.controls["filter"].value = "hann"
    assert "is unsure" in text_of(tuner)


def test_a_warning_lasts_as_long_as_its_cause(tmp_path):
    stored = counts_scan()
    stored["data_white"][1] = stored["data_dark"][1]
    scan = write_scan(tmp_path / "a.h5", **stored)
    tuner = recon.tune(scan, center=33.25, sliders={"views": ["0:60", "0:90"]})
    (of_flats,) = tuner.warnings
    tuner.controls["filter"].value = "hann"
    assert tuner.warnings == [of_flats]
    tuner.controls["views"].label = "0:60"
    assert "arc are missing" in text_of(tuner)
    tuner.controls["views"].label = "0:90"
    assert tuner.warnings == [of_flats]


@pytest.mark.parametrize(
    "path", [{"axis_tilt": 5}, {"shifts": np.linspace((-1, 0), (1, 0), 90)}], ids=["tilt", "shifts"]
)
def test_other_paths_than_the_circle_are_kept(scan, tmp_path, path):
    with warnings.catch_warnings(action="ignore"):
        tuner = recon.tune(recon.open_scan(scan, **path), center=33.25)
        assert_shows(tuner, scan, **tuner.options)
        assert_shows(tuner, scan, config=saved(tuner, tmp_path))
