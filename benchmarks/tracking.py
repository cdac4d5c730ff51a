"""Kill and resume a 2-rank run under a real MLflow server, and score with its logged model.

    python -m benchmarks.tracking PATH/TO/bin/mlflow

The server needs the full `mlflow` package, which is best given an environment of its own. It is
started on loopback, and is also stopped for part of the run.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import xcrossnet_rec as xc
from benchmarks.kills import last_saved, small_config, train_quietly, wait_until
from tests.ranks import Ranks
from xcrossnet_rec.cluster.node import reserved_port
from xcrossnet_rec.mlflow_model import log_bundle
from xcrossnet_rec.runs.tracking import import_mlflow


def check(uri: str, folder: Path, server: subprocess.Popen[bytes]) -> None:
    mlflow, run = import_mlflow(), folder / "run"
    mlflow.set_tracking_uri(uri)
    length = {"train.max_steps": 130, "train.patience": None, "tracking.mlflow": uri}
    config = xc.load_config(small_config(folder), length)

    def twins() -> list:
        return mlflow.search_runs(search_all_experiments=True, output_format="list")

    ranks = Ranks(2, train_quietly, config, run)
    wait_until(ranks, lambda: last_saved(run) >= 26 and twins())
    for process in ranks.processes:
        process.kill()
    ranks.outcomes()
    killed_at = last_saved(run)
    ranks = Ranks(2, train_quietly, config, run)
    os.killpg(server.pid, signal.SIGSTOP)
    wait_until(ranks, lambda: last_saved(run) >= killed_at + 26)
    os.killpg(server.pid, signal.SIGCONT)
    assert ranks.outcomes() == [None, None]

    (twin,) = twins()
    curve = mlflow.MlflowClient().get_metric_history(twin.info.run_id, "valid/auc")
    files = [file.path for file in mlflow.MlflowClient().list_artifacts(twin.info.run_id)]
    print(f"Killed after step {killed_at}. One run, {twin.info.status}, with {', '.join(files)}.")
    print(f"Validations at steps {sorted(point.step for point in curve)}.")
    xc.export_bundle(run, folder / "bundle")
    rows = pd.read_csv(folder / "clicks.tsv", sep="\t", names=config.data.format.names, dtype=str)
    logged = mlflow.pyfunc.load_model(log_bundle(folder / "bundle", run)).predict(rows)
    difference = abs(logged.probability - xc.load(folder / "bundle").predict(rows)).max()
    print(f"On {len(rows):,} rows, the logged model differs from the bundle by {difference:g}.")


def main() -> None:
    import_mlflow()  # whose settings the server inherits
    with reserved_port() as port, tempfile.TemporaryDirectory() as scratch:
        command = [sys.argv[1], "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
        command += ["--backend-store-uri=sqlite:///mlflow.db"]
        environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        server = subprocess.Popen(command, cwd=scratch, env=environment, start_new_session=True)
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        return check(f"http://127.0.0.1:{port}", Path(scratch), server)
                time.sleep(1)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
