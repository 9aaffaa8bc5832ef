"""Compile every .cu file with NVRTC, for a T4, an H200 and a Blackwell card. It needs no GPU."""

import sys
from pathlib import Path

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from gdsbatch import get_include
from gdsbatch.runtime.kernels import NVRTC_OPTIONS


def complaints(path: Path, architecture: str) -> str:
    headers = [f"-I{each}" for each in (find_nvidia_header_directory("cudart"), get_include())]
    options = [o.encode() for o in (*NVRTC_OPTIONS, f"-arch={architecture}", *headers)]
    _, program = nvrtc.nvrtcCreateProgram(path.read_bytes(), str(path).encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    return log.decode().strip("\0 \n") or ("" if status == 0 else str(status))


def main() -> None:
    files = [path for top in ("gdsbatch", "recon", "tests") for path in Path(top).rglob("*.cu")]
    found = [complaints(path, each) for path in files for each in ("sm_75", "sm_90", "sm_120")]
    if any(found) or not files:
        sys.exit("\n".join(filter(None, found)) or "found no kernels")
    print(f"compiled {len(files)} kernel files")


main()
