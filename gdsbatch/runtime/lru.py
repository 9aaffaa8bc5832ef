"""A cache in memory that drops what has gone unused the longest."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class LruCache(Generic[_Value]):
    """Any thread may use it. Sizes may be in any unit, such as bytes or entries."""

    def __init__(self) -> None:
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[_Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def pop(self, key: Hashable) -> _Value | None:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self.size -= size
            return value

    def put(self, key: Hashable, value: _Value, *, limit: int, size: int = 1) -> _Value:
        """Store and return `value`, and drop the oldest entries until `limit` holds."""
        with self._lock:
            self.size += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size
            while self.size > limit:
                self.size -= self._entries.popitem(last=False)[1][1]
        return value
