"""A job's warnings and notes, and how they are shown."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import as_flags, warn_user


@dataclass
class Messages:
    """Warnings, which cast doubt on the image, and notes, which only say what was decided."""

    # With None, warnings are kept but not shown.
    show: Callable[[str], None] | None = warn_user
    strict: bool = False
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def warn(self, message: str) -> None:
        if self.strict:
            raise InputError(f"{message} (`strict=True` makes this warning an error)")
        if message not in self.warnings:
            self.warnings.append(message)
            if self.show:
                self.show(message)


def with_flags(facts: dict[str, Any]) -> dict[str, Any]:
    """`facts` as a command reports them: its warnings and notes name flags, not keywords."""
    keys = facts.keys() & {"warnings", "notes"}
    return facts | {key: [as_flags(message) for message in facts[key]] for key in keys}


def listed(numbers: np.ndarray, most: int = 6) -> str:
    """Rising whole numbers as ranges that a flag would take: `3:4,10:20`."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    text = ",".join(f"{run[0]}:{run[-1] + 1}" for run in runs[:most])
    return text + (",..." if len(runs) > most else "")
