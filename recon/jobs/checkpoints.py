"""Keeping the journal up to date while a job writes."""

import threading
from collections.abc import Iterable

from gdsbatch.toolkit import Array, Journal, Writer
from recon.prepare.damage import DamageLog

# With the time that a flush takes, this is the most finished work that a kill can lose.
INTERVAL = 0.5


def record(journal: Journal, findings: DamageLog, durable: Iterable[range]) -> None:
    journal.add(durable)
    journal.state["findings"] = findings.tallies()
    journal.save()


class Recorder:
    """Writes slices, while a thread of its own flushes the finished ones and records them."""

    def __init__(self, writer: Writer, journal: Journal, findings: DamageLog, first: int) -> None:
        self.writer = writer
        self._journal, self._findings, self._first = journal, findings, first
        self._error: Exception | None = None
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="recon-journal", daemon=True)
        self._thread.start()

    def write(self, first: int, slices: Array) -> None:
        if self._error:
            raise self._error
        self.writer.write(first - self._first, slices)

    def _keep(self) -> None:
        try:
            while not self._is_ending.wait(INTERVAL):
                if durable := self.writer.checkpoint():
                    record(self._journal, self._findings, durable)
        except Exception as error:
            self._error = error

    def end(self) -> None:
        """Wait for the writes under way, and add those that are durable to the journal, unsaved."""
        self._is_ending.set()
        try:
            try:
                self.writer.wait()
            finally:
                self._thread.join()
                self._journal.add(self.writer.checkpoint())
        finally:
            self.writer.close()
        if self._error:
            raise self._error
