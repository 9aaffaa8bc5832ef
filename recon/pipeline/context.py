"""Where a reconstruction runs, and what it accumulates: counts, messages, timings and damage."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gdsbatch.toolkit import Device
from recon.prepare.damage import DamageLog
from recon.scans.loading import FrameLoader
from recon.settings.messages import Messages


class Clock:
    """Divides the time since it was made among phases. Time in nested phases goes to the inner."""

    def __init__(self) -> None:
        self.spent = dict.fromkeys(("setup", "reading", "computing", "writing", "journal"), 0.0)
        self._phase, self._since = "setup", time.perf_counter()

    def switch(self, phase: str) -> str:
        """Begin a phase, and return the one that it interrupts."""
        now, previous = time.perf_counter(), self._phase
        self.spent[previous] += now - self._since
        self._phase, self._since = phase, now
        return previous

    def total(self) -> float:
        self.switch(self._phase)
        return sum(self.spent.values())


@dataclass(frozen=True)
class Context:
    loader: FrameLoader
    messages: Messages
    clock: Clock = field(default_factory=Clock)
    damage: DamageLog = field(default_factory=DamageLog)

    @property
    def device(self) -> Device:
        return self.loader.device

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Count the enclosed time under `name`, and show it as an NVTX range."""
        outer = self.clock.switch(name)
        try:
            with self.device.nvtx_range(name):
                yield
        finally:
            self.clock.switch(outer)
