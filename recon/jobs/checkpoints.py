"""Keeping the journal up to date while a job writes."""

import threading
from collections.abc import Iterable

from gdsbatch.toolkit import Array, Journal, SliceMap, attach
from recon.pipeline.context import Context
from recon.prepare.damage import DamageLog

# With the time that a flush takes, this is the most finished work that a kill can lose.
INTERVAL = 0.5


def save_progress(journal: Journal, damage: DamageLog, durable: Iterable[range]) -> None:
    journal.add(durable)
    journal.state["findings"] = damage.tallies()
    journal.save()


class CheckpointingWriter:
    """Writes slices, while a thread of its own flushes the finished ones and records them."""

    def __init__(self, places: SliceMap, journal: Journal, context: Context, staging: int) -> None:
        self._writer = attach(places, context.device, context.loader.engine, staging)
        self._journal, self._damage = journal, context.damage
        self._error: Exception | None = None
        self._is_ending = threading.Event()
        self._thread = threading.Thread(
            target=self._checkpoint_regularly, name="recon-journal", daemon=True
        )
        self._thread.start()

    def write(self, first: int, slices: Array) -> None:
        if self._error:
            raise self._error
        self._writer.write(first, slices)

    def _checkpoint_regularly(self) -> None:
        try:
            # A new job's first save, which reading and computing need not wait for.
            self._journal.save()
            while not self._is_ending.wait(INTERVAL):
                if durable := self._writer.checkpoint():
                    save_progress(self._journal, self._damage, durable)
        except Exception as error:
            self._error = error

    def close(self) -> int:
        """Wait for the writes, and return their bytes. The caller must then save the journal."""
        self._is_ending.set()
        try:
            try:
                self._writer.wait()
            finally:
                self._thread.join()
                self._journal.add(self._writer.checkpoint())
        finally:
            self._writer.close()
        if self._error:
            raise self._error
        return self._writer.bytes_written
