"""Time and peak memory to export and serve huge tables and vocabularies, on synthetic rows.

python -m benchmarks.serving_scale hashed --size 100000000
python -m benchmarks.serving_scale vocabulary --size 20000000
"""

import argparse
import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml
from pyarrow import parquet

import xcrossnet_rec
from benchmarks.serving_load import server

HASHED_COLUMNS = 4


def write_clicks(path: Path, rows: int, columns: list[str]) -> None:
    """Every row has ids of its own."""
    random, writer = np.random.default_rng(0), None
    for start in range(0, rows, 1 << 20):
        numbers = np.arange(start, min(rows, start + (1 << 20)))
        ids = pc.binary_join_element_wise("id-", pa.array(numbers * 7919).cast(pa.string()), "")
        price = random.random(len(numbers), np.float32)
        label = random.random(len(numbers)) < price
        table = pa.table({"label": label, "price": price} | dict.fromkeys(columns, ids))
        writer = writer or parquet.ParquetWriter(path, table.schema)
        writer.write_table(table)
    writer.close()


def write_config(folder: Path, kind: str, size: int, width: int) -> Path:
    columns = [f"id{at}" for at in range(HASHED_COLUMNS if kind == "hashed" else 1)]
    write_clicks(folder / "train.parquet", 20_000 if kind == "hashed" else size, columns)
    write_clicks(folder / "valid.parquet", 2000, columns)
    data = {split: str(folder / f"{split}.parquet") for split in ("train", "valid")}
    data |= {"cache": str(folder / "cache"), "split": {"test": 0}, "min_count": 1}
    data["columns"] = {"price": "number"} | dict.fromkeys(columns, "category")
    data["hash_size"] = size // HASHED_COLUMNS if kind == "hashed" else 0
    # Rows start far apart, so that a wrong row shows in the probability.
    train = {"max_steps": 2, "table_init_std": 0.3}
    config = {"data": data, "model": {"embedding_dim": width}, "train": train}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def memory(pid: int) -> np.ndarray:
    """GB: the peak resident size, and the present private part, which leaves out mapped files."""
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
    return np.array([int(status.get(key, 0)) for key in ("VmHWM", "RssAnon")]) * 1024 / 1e9


def report(step: str, seconds: float, cpu_seconds: float, peaks: np.ndarray) -> None:
    print(f"| {step} | {seconds:.1f} | {cpu_seconds:.1f} | {peaks[0]:.2f} | {peaks[1]:.2f} |")


def command(*arguments: object) -> tuple[float, float, np.ndarray]:
    """Run a command of ours, for its seconds, CPU seconds and peak memory."""
    start, before, peaks = time.perf_counter(), os.times(), np.zeros(2)
    words = [sys.executable, "-m", "xcrossnet_rec", *map(str, arguments)]
    with subprocess.Popen(words, stdout=sys.stderr) as process:
        while process.poll() is None:
            peaks = np.maximum(peaks, memory(process.pid))
            time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4]), peaks


def serve(folder: Path) -> None:
    """Start a server, and hold its answers for known and unseen ids to the run's."""
    rows = next(parquet.ParquetFile(folder / "train.parquet").iter_batches(5000)).to_pylist()
    rows += [row | {"id0": f"unseen{at}"} for at, row in enumerate(rows[:100])]
    start, before = time.perf_counter(), os.times()
    with server(folder / "bundle") as (address, pid):
        seconds = time.perf_counter() - start
        with closing(http.client.HTTPConnection(address)) as connection:
            connection.request("POST", "/predict", json.dumps({"rows": rows}))
            served = json.load(connection.getresponse())["probabilities"]
        peaks = memory(pid)
    report("serve, until ready", seconds, sum(os.times()[2:4]) - sum(before[2:4]), peaks)
    expected = xcrossnet_rec.load(folder / "run").predict(rows)
    print(f"Largest difference from the run: {np.abs(expected - served).max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["hashed", "vocabulary"])
    parser.add_argument("--size", type=int, required=True, help="table rows")
    parser.add_argument("--width", type=int, default=8)
    parser.add_argument("--scratch", help="a folder with room for three times the tables")
    options = parser.parse_args()
    with TemporaryDirectory(dir=options.scratch) as scratch:
        folder = Path(scratch)
        config = write_config(folder, options.kind, options.size, options.width)
        command("train", config, "--out", folder / "run")
        exported = command("export", folder / "run", "--out", folder / "bundle")
        files = sorted((folder / "bundle").glob("*.bin"))
        print(*(f"{file.name}: {file.stat().st_size / 1e9:.2f} GB" for file in files), sep=", ")
        print("| Step | Seconds | CPU seconds | Peak resident (GB) | Private (GB) |")
        print("| --- " * 5 + "|")
        report("export", *exported)
        serve(folder)


if __name__ == "__main__":
    main()
