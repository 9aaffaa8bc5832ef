"""What a pickled array holds: how to open it again, and how to tell that it is still the same."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from gdsbatch.formats.flat import Raw
from gdsbatch.formats.layout import Layout
from gdsbatch.formats.opening import open_layout
from gdsbatch.runtime.errors import InputError


@dataclass(frozen=True)
class Origin:
    """The arguments of `gdsbatch.open`. The path is absolute, since a child may be elsewhere."""

    path: Path
    dataset: str | None
    raw: Raw | None
    device: str
    engine: str
    memory_limit: int | str | None

    def layout(self, expected: str) -> Layout:
        """The layout as it is now, which must have the `expected` fingerprint."""
        layout = open_layout(self.path, self.dataset, self.raw)
        if fingerprint(layout) != expected:
            raise InputError(
                f"{self.path} has changed since this array was opened and pickled; open it again"
            )
        return layout


def fingerprint(layout: Layout) -> str:
    """A short hash that changes when a file is written, replaced, added or removed."""
    if "fingerprint" not in layout.memo:
        files = [(str(each.path), each.inode, each.size, each.modified) for each in layout.files]
        digest = hashlib.sha256(ascii((files, layout.shape, layout.stored.str)).encode())
        for column in layout.extents:
            digest.update(column.tobytes())
        layout.memo["fingerprint"] = digest.hexdigest()[:32]
    return layout.memo["fingerprint"]
