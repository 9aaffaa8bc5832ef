"""Write an archive of what release 3a14e0a stores. README.md says how to run it."""

import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from recon.recording import Recorder

import recon
from tests.truth import OUTPUTS, counts_scan, write_scan

OPTIONS = {"center": 8.25, "pixel_size": "2um", "filter": "hann", "device": "cpu"}


def write_three_slices(self, first, slices, write=Recorder.write):
    """Stop a job as Ctrl-C would. A step could too, but it would count as a part of the job."""
    write(self, first, slices[: 3 - first])
    if first + len(slices) >= 3:
        raise KeyboardInterrupt


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def make():
    write_scan("scan.h5", **counts_scan(views=24, rows=6, columns=17, center=8.25, dtype="u2"))
    # A job knows its input by its time, and an archive keeps whole seconds exactly.
    os.utime("scan.h5", (1_700_000_000, 1_700_000_000))
    Path("settings.toml").write_text(recon.tune("scan.h5", **OPTIONS).toml)
    for name in OUTPUTS:
        recon.reconstruct("scan.h5", f"volumes/{name}", **OPTIONS)
        with mock.patch.object(Recorder, "write", write_three_slices), suppress(KeyboardInterrupt):
            recon.reconstruct("scan.h5", f"stopped/{name}", **OPTIONS)
    batch = "batch", "scan.h5", "-o", "batch", "--config", "settings.toml"
    subprocess.run([sys.executable, "-m", "recon", *batch], check=True)


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make()
        for name in sorted(os.listdir()):
            archive.add(name, filter=anonymous)
