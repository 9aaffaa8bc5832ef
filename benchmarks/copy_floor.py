"""The least that a job from tmpfs to tmpfs could take: `python copy_floor.py SCAN OUT [--one]`.

It moves P's bytes up to the GPU and a volume's bytes down, both at once, and computes nothing. With
`--one`, the volume is one file, filled through a mapping, which is the quickest way that we know.
"""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import cupy
import cupyx
import numpy as np

PIECE, SLICES = 4 << 20, 1024
scan, out, is_one_file = os.open(sys.argv[1], os.O_RDONLY), sys.argv[2], "--one" in sys.argv
offsets, numbers = iter(range(0, 1800 * PIECE, PIECE)), iter(range(SLICES))
image = cupy.random.random(PIECE, np.float32).view(np.uint8).reshape(4, PIECE)
cupy.cuda.Device().synchronize()
if is_one_file:
    os.ftruncate(whole := os.open(out, os.O_RDWR | os.O_CREAT), SLICES * image.nbytes)
    volume = np.frombuffer(mmap.mmap(whole, 0), np.uint8).reshape(SLICES, *image.shape)
else:
    os.mkdir(out)


def upload() -> None:
    halves, target = cupyx.empty_pinned((2, PIECE), np.uint8), cupy.empty(PIECE, np.uint8)
    stream = cupy.cuda.Stream(non_blocking=True)
    for turn, offset in enumerate(offsets):
        os.preadv(scan, [halves[turn % 2]], offset)
        stream.synchronize()
        target.set(halves[turn % 2], stream)
    stream.synchronize()


def download() -> None:
    host, stream = cupyx.empty_pinned(PIECE, np.uint8), cupy.cuda.Stream(non_blocking=True)
    for number in numbers:
        file = None if is_one_file else os.open(f"{out}/{number}", os.O_WRONLY | os.O_CREAT)
        for part in range(len(image)):
            image[part].get(stream, out=host)
            if file is None:
                volume[number, part] = host
            else:
                os.write(file, host)
        if file is not None:
            os.close(file)


with ThreadPoolExecutor(20) as pool:
    work = [upload] * 6 + [download] * (6 if is_one_file else 14)
    for each in list(map(pool.submit, work)):
        each.result()
