"""Settings of the cache of decoded data, from environment variables.

On disk the cache holds tiles of whole arrays, and in host memory the results of small reads. It
only saves time: any part may be removed at any moment, and the source is then read instead.
"""

import os
from pathlib import Path

from gdsbatch.runtime.sizes import parse_size


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gdsbatch"


def disk_folder() -> Path:
    return Path(os.environ.get("GDSBATCH_CACHE_DIR") or cache_home()).expanduser().absolute()


def disk_limit() -> int:
    return _limit("GDSBATCH_CACHE_SIZE", "64GiB")


def memory_limit() -> int:
    return _limit("GDSBATCH_CACHE_MEMORY", "512MiB")


def _limit(name: str, default: str) -> int:
    text = os.environ.get(name, "").strip() or default
    return 0 if text == "0" else parse_size(text, f"{name} (0 turns it off)")
