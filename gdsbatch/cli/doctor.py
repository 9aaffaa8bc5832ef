"""`gdsbatch doctor`: explains the results of the GPUDirect Storage probe."""

from pathlib import Path
from typing import Any

from gdsbatch.runtime.errors import InputError
from gdsbatch.transport.gds import has_dma_route, remember, run_probe

_WITH_DMA = ("ext4", "xfs", "lustre", "nfs", "nfs4", "gpfs", "wekafs", "beegfs")


def examine(path: Path, device: str, seconds: float) -> dict[str, Any]:
    """The probe's findings, with `gds`, `engine`, `verdict` and `advice` added.

    They replace the answer that runs have cached for this mount.
    """
    findings = run_probe(path, device, seconds)
    if findings.get("exists") is False:
        raise InputError(f"{path} does not exist")
    remember(path, findings)
    if "dma" in findings:
        calls = findings["dma"]["read"]
        has_kvikio = "plain" in calls and findings["kvikio"]
        findings["direct_engines"] = ["cufile"] * bool(calls) + ["kvikio"] * has_kvikio
    gds, verdict, advice = diagnose(findings, has_dma_route())
    engine = "cufile" if gds == "direct" else "posix"
    conclusions = {"gds": gds, "engine": engine, "verdict": verdict, "advice": advice}
    return {"path": str(path), **findings, **conclusions}


def diagnose(findings: dict[str, Any], has_route: bool) -> tuple[str, str, str]:
    """The GDS mode, a sentence that explains it, and advice."""
    step, kind = findings.get("step", "starting Python"), findings.get("file_system")
    if (dma := findings.get("dma", {})).get("read") and "timed_out" not in findings:
        if dma.get("write") == []:
            advice = "Nothing: --engine auto writes with posix. Check the mount's settings."
            return "direct", "GPUDirect Storage works here for reading, but not writing.", advice
        return "direct", "GPUDirect Storage works here, with the cufile engine.", "Nothing."
    if "timed_out" in findings:
        verdict = f"The check gave up after {findings['timed_out']:g} s, while {step}."
        advice = "Check that the storage answers and nvidia-smi runs. --engine posix avoids cuFile."
        return "unknown", verdict, advice
    if not findings.get("batch_works"):
        problem = findings.get("problem", f"the check crashed while {step}")
        if "gpu" not in findings:
            advice = "Run on a machine with an NVIDIA GPU that CuPy can use, or stay on the CPU."
        else:
            advice = "Fix that if you can. Until then, the posix engine feeds the GPU."
        return "off", f"GPUDirect Storage does not work here: {problem}.", advice
    if not has_route:
        reason = "the nvidia-fs kernel module is not loaded"
        advice = (
            "Ask an administrator to install the nvidia-gds package and run `modprobe nvidia_fs`, "
            "or for NVMe to set use_pci_p2pdma in /etc/cufile.json."
        )
    elif not dma:
        verdict = f"cuFile reads work, but the check crashed while {step}."
        advice = "Upgrade cuFile, or choose --engine cufile yourself."
        return "unknown", verdict, advice
    elif kind not in _WITH_DMA:
        reason = f"{kind} file systems have no DMA path"
        advice = "Keep the data on ext4 or XFS on NVMe, or on a cluster file system with GDS."
    else:
        reason = "cuFile chose not to use DMA for this disk"
        advice = (
            "Run NVIDIA's `gdscheck -p`. Usual causes: a disk that is not NVMe, a network mount "
            "without RDMA, an IOMMU that is on, or ext4 not mounted with data=ordered."
        )
    verdict = f"cuFile works here only in compatibility mode, through host memory: {reason}."
    return "compat", verdict, advice


def report(findings: dict[str, Any]) -> str:
    version = findings.get("cufile")
    rows = {
        "Path": findings["path"],
        "File system": "mount" in findings and f"{findings['file_system']} at {findings['mount']}",
        "GPU": findings.get("gpu", "none usable"),
        "cuFile": version and f"{version // 1000}.{version % 1000 // 10}",
        "KvikIO": "kvikio" in findings and ("installed" if findings["kvikio"] else "not installed"),
        "GDS": findings["gds"],
        **{
            f"DMA to {direction}": " and ".join(kinds) + " calls" if kinds else "none"
            for direction, kinds in findings.get("dma", {}).items()
        },
        "--engine auto": findings["engine"],
    }
    lines = [f"{name:<15}{value}" for name, value in rows.items() if value]
    return "\n".join([*lines, "", findings["verdict"], f"What to do: {findings['advice']}"])
