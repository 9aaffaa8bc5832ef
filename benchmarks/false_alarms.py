"""Count the untrue warnings on seeded sound scans: `python -m benchmarks.false_alarms [COUNT]`."""

import sys

from tests.recon.prepare.sound_scans import false_alarms


def main(count: int = 200) -> int:
    found = {seed: said for seed in range(count) if (said := false_alarms(seed))}
    for seed, said in found.items():
        print(f"seed {seed}: {' | '.join(said)}")
    print(f"{len(found)} of {count} sound scans gave a false alarm")
    return len(found)


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
