"""HTTP latency beside another checkout's server, on bundles that each exported from one run.

    python -m benchmarks.serving_beside CHECKOUT ITS_BUNDLE OUR_BUNDLE

The run is that of `benchmarks.ranking`, or one on synthetic clicks as in `benchmarks.serving`.
"""

import argparse
import http.client
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import xcrossnet_rec
from benchmarks.ranking import bodies, post
from benchmarks.serving import median_ms, raw_rows
from benchmarks.serving_load import server


def requests(bundle: Path) -> dict[str, tuple[str, list[bytes], int]]:
    """Each way's route, bodies and number of requests."""
    if "watched" in xcrossnet_rec.load(bundle).columns:
        return {
            "`/rank`, ids": ("/rank", bodies("ids", 50), 200),
            "`/predict`, a context and item rows": ("/predict", bodies("context"), 30),
            "`/predict`, whole rows": ("/predict", bodies("rows"), 20),
        }
    with TemporaryDirectory() as scratch:
        xcrossnet_rec.synth(256, Path(scratch, "clicks.tsv"))
        rows = raw_rows(Path(scratch, "clicks.tsv"), 256)
    single = [json.dumps({"rows": [row]}).encode() for row in rows]
    return {
        "`/predict`, one row": ("/predict", single, 1000),
        "`/predict`, 256 rows": ("/predict", [json.dumps({"rows": rows}).encode()], 100),
    }


def ask(connection: http.client.HTTPConnection, route: str, turns: Iterator[bytes]) -> None:
    assert post(connection, route, next(turns)) == 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkout", "theirs", "ours"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    options = parser.parse_args()
    sides = [(options.theirs, options.checkout), (options.ours, None), (options.theirs, None)]
    with ExitStack() as stack:
        connections = []
        for bundle, checkout in sides:
            address, _ = stack.enter_context(server(bundle, checkout=checkout))
            connections.append(stack.enter_context(closing(http.client.HTTPConnection(address))))
        print("| Way | Theirs, ms | Ours | Ours on their bundle |\n| --- | --- | --- | --- |")
        for name, (route, each, count) in requests(options.ours).items():
            calls = [partial(ask, connection, route, cycle(each)) for connection in connections]
            for connection in connections:
                connection.close()  # or its server may have dropped it as idle
            times = median_ms(calls, count, time.perf_counter)
            print(f"| {name} | " + " | ".join(f"{taken:.2f}" for taken in times) + " |")


if __name__ == "__main__":
    main()
