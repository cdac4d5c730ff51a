"""`prepare` on a Ray of this machine, beside the local engine: python -m benchmarks.prepare_ray

The rows are synthetic, in Criteo's layout. Each figure is of one whole command with an empty cache,
so Ray's includes its start.
"""

import argparse
import math
import os
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.prepare import CONFIG, XCROSSNET
from xcrossnet_rec import synth

TERABYTE_ROWS, TARGET_SECONDS, NODE_CORES = 4_373_472_329, 15 * 60, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--file", type=Path, help="those rows, if they are already written")
    options, cores, rates = parser.parse_args(), len(os.sched_getaffinity(0)), {}
    with TemporaryDirectory() as scratch:
        clicks = options.file or Path(scratch, "clicks.tsv")
        if not options.file:
            synth(options.rows, clicks)
        for engine in ("local", "ray"):
            settings = [f"data.train={clicks}", f"data.cache={scratch}/{engine}"]
            command = [*XCROSSNET, "prepare", CONFIG, *settings, f"data.engine={engine}"]
            started = time.perf_counter()
            env = os.environ | {"RAY_ADDRESS": "local"}
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=env)
            rates[engine] = options.rows / (seconds := time.perf_counter() - started)
            print(f"{engine:<8}{seconds:>8.1f} s{rates[engine]:>12,.0f} rows/s", flush=True)
    needed = TERABYTE_ROWS / TARGET_SECONDS / (rates["ray"] / cores)
    print(
        f"On {cores} cores, Ray reaches {rates['ray'] / rates['local']:.0%} of the local engine.\n"
        f"Calculated, if nothing else limits it: Criteo 1 TB in 15 minutes takes {needed:.0f} "
        f"cores, or {math.ceil(needed / NODE_CORES)} node(s) of {NODE_CORES}."
    )


if __name__ == "__main__":
    main()
