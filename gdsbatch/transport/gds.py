"""Whether GPUDirect Storage really reaches a mount, from a cached probe in a child process."""

import functools
import hashlib
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from gdsbatch.runtime.cache_settings import cache_home
from gdsbatch.runtime.device import Device
from gdsbatch.runtime.mounts import is_in_memory, mount_of

log = logging.getLogger(__name__)

NVIDIA_FS = Path("/proc/driver/nvidia-fs")
PROBE_SECONDS = 30.0
# Part of each cached answer's name, so that answers in another format are never read.
_CACHE_VERSION = 2
# This process's probes that gave no answer. They are not kept on disk, since the cause may pass.
_unanswered: set[Path] = set()


def _configuration() -> str:
    return _read_once(os.environ.get("CUFILE_ENV_PATH_JSON", "/etc/cufile.json"))


@functools.cache
def _read_once(path: str) -> str:
    """cuFile too reads its settings only once."""
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def has_dma_route() -> bool:
    """DMA needs the nvidia-fs module, or cuFile set to use the kernel's peer-to-peer DMA."""
    return (
        NVIDIA_FS.exists()
        or os.environ.get("CUFILE_USE_PCIP2PDMA", "").lower() in ("true", "1")
        or re.search(r'"use_pci_p2pdma"\s*:\s*true', _configuration()) is not None
    )


def run_probe(path: Path, device: str, seconds: float = PROBE_SECONDS) -> dict[str, Any]:
    """Try GDS on a path. `dma` lists the kinds of call that got DMA, for `read` and for `write`."""
    findings = _run_child(path, device, seconds)
    if findings.get("has_statistics") is False and has_dma_route():
        # CUDA 12's cuFile keeps no statistics. With compatibility mode off, only DMA can succeed.
        strict = _run_child(path, device, seconds, CUFILE_ALLOW_COMPAT_MODE="false")
        findings["dma"] = {"read": [], "write": []}
        findings |= {key: strict[key] for key in ("dma", "timed_out") if key in strict}
    log.info("GDS probe of %s: %s", path, findings)
    return findings


def _run_child(path: Path, device: str, seconds: float, **environment: str) -> dict[str, Any]:
    """Run `probe.py` in a child process, and return what it found before it ended or timed out."""
    # The child must find this copy of the package, installed or not.
    search = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    findings: dict[str, Any] = {}
    with tempfile.TemporaryFile() as answers:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "gdsbatch.transport.probe", path, device],
            stdin=subprocess.DEVNULL,
            stdout=answers,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(search)},
        )
        try:
            child.wait(seconds)
        except subprocess.TimeoutExpired:
            findings["timed_out"] = seconds
        finally:
            # No wait follows: a child stuck in a driver may never die.
            child.kill()
        answers.seek(0)
        for line in answers:
            with suppress(ValueError, TypeError):
                findings.update(json.loads(line))
    return findings


def _cache_file(path: Path, device: str) -> Path:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CUFILE_"))
    settings = [item for item in settings if "LOG" not in item[0]]
    subject = repr((_CACHE_VERSION, boot, mount_of(path), device, sys.prefix, settings))
    name = hashlib.sha256((subject + _configuration()).encode(errors="replace")).hexdigest()[:24]
    return cache_home() / f"probe-{name}.json"


def remember(path: Path, findings: dict[str, Any]) -> None:
    """Keep a probe's answer for this mount until the next boot, or forget the last one."""
    cached = _cache_file(path, findings.get("device", ""))
    with suppress(OSError):
        cached.unlink(missing_ok=True)
        if "dma" in findings and "timed_out" not in findings:
            cached.parent.mkdir(parents=True, exist_ok=True)
            cached.write_text(json.dumps(findings["dma"]))


def dma_calls(device: Device, path: Path, write: bool) -> list[str] | None:
    """Which of cuFile's `batch` and `plain` calls get DMA on a path's mount; None if unknown."""
    if not device.is_gpu or is_in_memory(path) or not has_dma_route():
        return []
    cached, direction = _cache_file(path, str(device)), "write" if write else "read"
    # An answer from a read-only folder says nothing of writing.
    with suppress(OSError, ValueError, KeyError):
        return json.loads(cached.read_bytes())[direction]
    if cached in _unanswered:
        return None
    findings: dict[str, Any] = {"device": str(device)} | run_probe(path, str(device))
    remember(path, findings)
    if (calls := findings.get("dma", {}).get(direction)) is None or "timed_out" in findings:
        _unanswered.add(cached)
        return None
    return calls


def gds_mode(engine: str, device: Device, path: Path, write: bool = False) -> str:
    """`direct` for true DMA, `compat` through cuFile's host buffers, `off`, or `unknown`."""
    if engine not in ("cufile", "kvikio") or not device.is_gpu:
        return "off"
    if (calls := dma_calls(device, path, write)) is None:
        return "unknown"
    # KvikIO makes only plain calls.
    return "direct" if "plain" in calls or (calls and engine == "cufile") else "compat"
