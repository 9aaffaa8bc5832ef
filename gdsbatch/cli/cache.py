"""`gdsbatch cache`: listing and clearing the decoded copies on disk."""

import json
import time
from typing import Any

from gdsbatch.runtime.cache_folder import entries
from gdsbatch.runtime.cache_settings import disk_folder, disk_limit, memory_limit
from gdsbatch.runtime.errors import StorageError
from gdsbatch.runtime.sizes import format_size


def run(clear: bool, as_json: bool) -> None:
    """List the entries, most recently used first. With `clear`, remove them all beforehand."""
    folder = disk_folder()
    limits = {"limit": disk_limit(), "memory_limit": memory_limit()}
    if clear:
        for entry in entries():
            entry.remove()
        if entries():
            raise StorageError(f"cannot remove {entries()[0].path}")
    listed: list[dict[str, Any]] = [
        {
            "source": entry.record().get("source", "unknown"),
            "bytes": entry.size(),
            "last_used": time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used())),
        }
        for entry in reversed(entries())
        if entry.size()
    ]
    held = sum(each["bytes"] for each in listed)
    if as_json:
        print(json.dumps({"folder": str(folder), "bytes": held, **limits, "entries": listed}))
        return
    disk, memory = map(format_size, limits.values())
    print(f"{folder}: {format_size(held)} of at most {disk}; {memory} in each process's memory")
    for each in listed:
        print(f"{format_size(each['bytes']):>10}  {each['last_used']}  {each['source']}")
