import json

import pytest

import recon
from recon.settings.config import read_config
from tests.commands import refusal
from tests.truth import counts_scan, write_scan


def config(tmp_path, text):
    (tmp_path / "a.toml").write_bytes(text.encode())
    return tmp_path / "a.toml"


@pytest.mark.parametrize(
    "text",
    [
        'center = 33.5\npixel_size = 0.002\nslices = "1:3"\ncircle_mask = true',
        "\ufeffCenter=33.5\r\n\r\npixel-size='2um' # ours\r\nslices='1:3'\r\nCIRCLE_MASK=true\r\n",
        '[geometry]\ncenter = "33.5"\n"pixel size" = "2 µm"\n[b]\nslices="1:3"\ncircle-mask=true',
    ],
)
def test_settings_as_people_save_them(tmp_path, text):
    expected = {"center": 33.5, "pixel_size": 0.002, "slices": slice(1, 3), "circle_mask": True}
    assert read_config(config(tmp_path, text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("center = 33,5", "line 1.*decimals a point"),
        ("filter = “hann”", "plain quotes"),
        ("centre = 3", "did you mean center"),
        ("center = 3\n[a]\nCenter = 4", "center twice"),
        ("circle_mask = 'false'", "--circle-mask must be"),
        ("pixel_size = '2 furlongs'", "--pixel-size must be"),
        ("format_version = 2", "needs a newer"),
    ],
)
def test_faulty_settings_name_the_file_and_the_cause(tmp_path, text, message):
    with refusal(f"a.toml.*{message}"):
        read_config(config(tmp_path, text))


def test_a_flag_beats_the_config_which_beats_the_scan(tmp_path, command):
    scan = write_scan(tmp_path / "scan.h5", **counts_scan())
    (tmp_path / "angles.txt").write_text("\n".join(map(str, range(10, 190, 2))))
    path = config(tmp_path, "angles = 'angles.txt'\npixel_size = '2um'\nslices = '0:2'")
    done = command("recon", "info", scan, "--config", path, "--pixel-size", "3um", "--json")
    facts = json.loads(done.stdout)
    assert (facts["first_angle"], facts["origins"]["first_angle"]) == (10, str(path))
    assert (facts["pixel_size"], facts["origins"]["pixel_size"]) == (0.003, "--pixel-size")
    result = recon.reconstruct(scan, config=path, rows="1:4")
    assert (result.shape[0], result.voxel_size) == (3, 0.002)
