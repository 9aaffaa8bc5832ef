"""What a transfer costs: a fixed time for the request, plus a time for each byte."""

from dataclasses import dataclass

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

    def seconds_for(self, size: int) -> float:
        return self.seconds_per_request + size / self.bytes_per_second

    def size_for(self, overhead: float) -> int:
        """The transfer size at which the request costs this fraction of what its bytes do."""
        return round_up(int(self.gap / overhead))
