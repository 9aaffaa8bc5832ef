"""What each method of ring removal removes, and what it damages: `python -m benchmarks.ring_truth`.

It prints the two tables of docs/performance.md.
"""

import warnings

import numpy as np

from tests.recon.prepare.stripes import CONCENTRIC, NOT_CONCENTRIC, error_cut, measured, slice_of
from tests.truth import relative_error

METHODS, SEEDS = ("all", "sorting", "wavelet"), range(1, 6)


def _print_table(heading: str, rows: dict[str, list[str]]) -> None:
    print(f"\n| {heading} | " + " | ".join(f"`{method}`" for method in METHODS) + " |")
    print("| --- " * (1 + len(METHODS)) + "|")
    for name, cells in rows.items():
        print(f"| {name} | " + " | ".join(cells) + " |")


def _cut(method: str, kind: str) -> str:
    cuts = [error_cut(method, kind, seed) for seed in SEEDS]
    return "Worse" if np.median(cuts) < 0 else f"{np.median(cuts):.0%} ({min(cuts):.0%})"


def _damage(method: str, ellipses: tuple) -> str:
    rows = measured(ellipses, 2e4)
    image, said = slice_of(rows, method)
    return f"{relative_error(image, slice_of(rows)[0]):.1%}" + (", warned" if said else "")


def main() -> None:
    warnings.simplefilter("ignore")
    kinds = ("full", "gain", "partial", "wide", "dead", "noisy")
    _print_table("Stripes", {k.capitalize(): [_cut(m, k) for m in METHODS] for k in kinds})
    samples = {f"Off the axis: {name}": each for name, each in NOT_CONCENTRIC.items()}
    samples |= {f"Concentric: {name}": each for name, each in CONCENTRIC.items()}
    _print_table("Sample", {name: [_damage(m, s) for m in METHODS] for name, s in samples.items()})


if __name__ == "__main__":
    main()
