"""What monitoring shows and costs: python -m benchmarks.monitoring BUNDLE ROWS COLUMN

ROWS is a Parquet file of rows that are later than the bundle's. They are put to one worker in this
process, as they are and then with COLUMN in a unit a thousand times as large. Times are of the CPU,
without HTTP, and requests with and without monitoring take turns.
"""

import argparse
import time
from pathlib import Path
from statistics import mean

import polars as pl
from pydantic_core import to_json

from xcrossnet_rec import load, serve
from xcrossnet_rec.serving.app import Service
from xcrossnet_rec.serving.settings import ServerSettings


def worker(bundle, **options):
    given = serve.__kwdefaults__ | {"bundle": bundle.absolute(), "port": 0} | options
    return Service(ServerSettings.parse(given))


def bodies(rows, size, count):
    return [to_json({"rows": rows[at * size : at * size + size]}) for at in range(count)]


def seconds(function, *arguments):
    started = time.thread_time()
    function(*arguments)
    return time.thread_time() - started


def show_drift(bundle, rows, column):
    for name, scale in (("as they are", 1), ("in another unit", 1000)):
        service = worker(bundle)
        scaled = [row | {column: row[column] and row[column] / scale} for row in rows]
        for at, body in enumerate(bodies(scaled, 4, len(rows) // 4), 1):
            service._predict(body)
            if at % 100 == 0:
                list(service.drift.collect())
        samples = [one for family in service.drift.collect() for one in family.samples]
        print(f"\n{len(rows):,} rows {name}:")
        for one in samples:
            is_own = one.labels.get("column") == column or "task" in one.labels
            if is_own or (
                scale == 1 and one.name.endswith(("drift", "ratio")) and one.value > 0.05
            ):
                print(f"  {one.name} {list(one.labels.values())[1:]} {one.value:,.3f}")


def show_cost(bundle, rows):
    print("\n| Rows | Without, µs | With, µs | A look at the sample, ms | A scrape, ms |")
    for size, count in ((1, 3000), (256, 300)):
        service, times, looks = worker(bundle), ([], []), []
        listeners, each = service.on_answer, bodies(rows, size, min(count, len(rows) // size))
        for at in range(count):
            for is_watched in (at % 2, 1 - at % 2):
                service.on_answer = listeners * is_watched
                times[is_watched].append(seconds(service._predict, each[at % len(each)]))
            if at % (count // 3) == count // 3 - 1:
                looks.append(seconds(lambda service=service: service.drift._update(looks=True)))
        figures = *(1e6 * mean(one) for one in times), 1e3 * mean(looks)
        figures += (1e3 * seconds(service.metrics),)
        print(f"| {size} |", " | ".join(f"{one:,.0f}" for one in figures), "|")
    service = worker(bundle, treatment=bundle.absolute(), split_by="user")
    contexts = [{"user": f"u{user}"} for user in range(5000)]
    split = seconds(lambda: list(map(service.arms._split.assign, contexts))) / len(contexts)
    print(f"To assign a user to an arm takes {1e6 * split:.0f} µs.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("rows", type=Path)
    parser.add_argument("column")
    options = parser.parse_args()
    frame = pl.read_parquet(options.rows)
    frame = frame.select(x for x in frame.columns if x in load(options.bundle).columns)
    rows = frame.sample(min(len(frame), 4000), shuffle=True, seed=0).to_dicts()
    show_drift(options.bundle, rows, options.column)
    show_cost(options.bundle, rows)


if __name__ == "__main__":
    main()
