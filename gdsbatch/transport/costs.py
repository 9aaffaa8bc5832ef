"""What a transfer costs, and how many some storage is given at once."""

from dataclasses import dataclass
from typing import Any

from gdsbatch.runtime.sizes import round_up


@dataclass(frozen=True)
class CostModel:
    """A transfer of n bytes takes `seconds_per_request + n / bytes_per_second`."""

    seconds_per_request: float
    bytes_per_second: float

    @property
    def gap(self) -> int:
        """The bytes that cost as much as a request. A smaller gap is read rather than skipped."""
        return int(self.seconds_per_request * self.bytes_per_second)

    def seconds_for(self, size: Any) -> Any:
        """The cost of one size, or of each in an array."""
        return self.seconds_per_request + size / self.bytes_per_second

    def size_for(self, overhead: float) -> int:
        """The transfer size at which the request costs this fraction of what its bytes do."""
        return round_up(int(self.gap / overhead))


@dataclass(eq=False)
class Pace:
    """What transfers cost on some storage, and the `depth`: how many it is given at once.

    Storage that `is_fast` outruns Python, unless each step of Python handles many bytes. If it
    `is_memory`, the files are on tmpfs or in the page cache.
    """

    costs: CostModel
    depth: int
    is_fast: bool = False
    is_memory: bool = False
    in_flight: int = 0
