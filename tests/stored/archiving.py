"""What the scripts here share. It must also run in a checkout of the first release."""

import os
import tarfile
import tempfile

from tests.truth import counts_scan, write_scan


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def write_archive(path, make):
    """Call `make` in a folder that holds only scan.h5, and store all that is there afterwards."""
    with tarfile.open(path, "x:xz") as archive, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_scan("scan.h5", **counts_scan(views=24, rows=6, columns=17, center=8.25, dtype="u2"))
        # A job knows its input by its time, and an archive keeps whole seconds exactly.
        os.utime("scan.h5", (1_700_000_000, 1_700_000_000))
        make()
        for name in sorted(os.listdir()):
            archive.add(name, filter=anonymous)
