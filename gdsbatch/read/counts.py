"""Statistics of reads, measured or planned."""

import operator
import threading
from dataclasses import dataclass, field

from gdsbatch.runtime.html import html_table
from gdsbatch.runtime.sizes import format_size


@dataclass(frozen=True)
class Counts:
    """`requests` are contiguous ranges asked for; `transfers` are the reads issued for them.

    `bytes_read` includes padding. For compressed data, the other fields count decoded bytes and
    bytes written to the disk cache.
    """

    requests: int = 0
    transfers: int = 0
    bytes_read: int = 0
    decoded_on_host: int = field(default=0, compare=False)
    decoded_on_gpu: int = field(default=0, compare=False)
    bytes_cached: int = field(default=0, compare=False)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.add, vars(self).values(), vars(other).values()))

    def _repr_html_(self) -> str:
        sizes = {
            "bytes read": self.bytes_read,
            "mean transfer": self.bytes_read / max(self.transfers, 1),
            "decoded on the host": self.decoded_on_host,
            "decoded on the GPU": self.decoded_on_gpu,
            "written to the cache": self.bytes_cached,
        }
        rows = [("requests", f"{self.requests:,}"), ("transfers", f"{self.transfers:,}")]
        return html_table("Reads", rows + [(k, format_size(n)) for k, n in sizes.items() if n])


class Tally:
    """A running total of `Counts` that any thread may add to."""

    def __init__(self) -> None:
        self.counts = Counts()
        self._lock = threading.Lock()

    def add(self, counts: Counts) -> None:
        with self._lock:
            self.counts += counts
