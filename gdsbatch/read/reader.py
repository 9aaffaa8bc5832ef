"""What an open array and an open request queue have in common."""

from typing import Self

from gdsbatch.read.counts import Counts
from gdsbatch.read.fetcher import Fetcher
from gdsbatch.runtime.freeing import when_collected


class Reader:
    """Owns a `Fetcher`, and closes it on `close`, after a `with` block, or when it is collected."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._close = when_collected(self, fetcher.close)

    @property
    def device(self) -> str:
        """Where results are put: "cpu" or "cuda:N"."""
        return str(self._fetcher.device)

    @property
    def stats(self) -> Counts:
        """`requests`, `transfers` and `bytes_read` so far, and the bytes decoded and cached."""
        return self._fetcher.tally.counts

    def close(self) -> None:
        """Cancel reads that have not begun, free the staging memory and close the files."""
        if self._close.detach():
            self._fetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
