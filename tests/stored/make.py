"""Write an archive of what release 3a14e0a stores. README.md says how to run it."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

from archiving import write_archive
from recon.recording import Recorder

import recon
from tests.truth import OUTPUTS

OPTIONS = {"center": 8.25, "pixel_size": "2um", "filter": "hann", "device": "cpu"}


def write_three_slices(self, first, slices, write=Recorder.write):
    """Stop a job as Ctrl-C would. A step could too, but it would count as a part of the job."""
    write(self, first, slices[: 3 - first])
    if first + len(slices) >= 3:
        raise KeyboardInterrupt


def make():
    Path("settings.toml").write_text(recon.tune("scan.h5", **OPTIONS).toml)
    for name in OUTPUTS:
        recon.reconstruct("scan.h5", f"volumes/{name}", **OPTIONS)
        with mock.patch.object(Recorder, "write", write_three_slices), suppress(KeyboardInterrupt):
            recon.reconstruct("scan.h5", f"stopped/{name}", **OPTIONS)
    batch = "batch", "scan.h5", "-o", "batch", "--config", "settings.toml"
    subprocess.run([sys.executable, "-m", "recon", *batch], check=True)


if __name__ == "__main__":
    write_archive(sys.argv[1], make)
