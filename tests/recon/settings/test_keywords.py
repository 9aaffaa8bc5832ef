"""What an editor and `help` show of the public functions."""

import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest

import recon


def test_the_typed_keywords_match_the_options():
    script = runpy.run_path(Path(__file__).parents[3] / ".ci/write_keywords.py")
    assert script["TARGET"].read_text() == script["source"](), "run .ci/write_keywords.py"


@pytest.mark.parametrize("name", recon.__all__)
def test_every_parameter_is_typed_and_described(name):
    public = getattr(recon, name)
    text = inspect.getdoc(public) + (inspect.getdoc(public.__init__) if name == "Scan" else "")
    assert "Examples" in text
    for parameter in inspect.signature(public).parameters.values():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert parameter.annotation is not parameter.empty
        assert f"\n{parameter.name}" in text


def test_the_signature_of_fbp_shows_the_default_that_it_uses():
    shown = inspect.signature(recon.fbp).parameters["values"].default
    sinogram, keywords = np.hanning(16) * np.ones((20, 1)), {"center": 7.5, "device": "cpu"}
    given = recon.fbp(sinogram, "0:180", values=shown, **keywords)
    assert np.array_equal(recon.fbp(sinogram, "0:180", **keywords), given)


def test_verbose_shows_the_route_the_plan_and_the_windows(tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.hanning(16) * np.ones((20, 2, 1), "f4"))
    keywords = {"angles": "0:180", "values": "attenuation", "center": 7.5, "device": "cpu"}
    recon.reconstruct(tmp_path / "a.npy", verbose=True, **keywords)
    log = capsys.readouterr().err
    assert all(word in log for word in ("route: ", "plan: ", "window"))
    recon.reconstruct(tmp_path / "a.npy", **keywords)
    assert not capsys.readouterr().err
