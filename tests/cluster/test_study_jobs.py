"""A study's jobs under Slurm, whose commands are small scripts here."""

import os

import pytest

from xcrossnet_rec import load_config, prepare
from xcrossnet_rec.config.experiments import JobsConfig
from xcrossnet_rec.experiments import jobs
from xcrossnet_rec.experiments.trials import Trial


@pytest.mark.parametrize(
    ("records", "cause"),
    [("7|train-0|CANCELLED by 1000", "ended as CANCELLED"), ("", "has vanished")],
)
def test_a_job_that_is_cancelled_or_vanishes_fails_its_trial_and_is_submitted_again(
    tiny_config, tmp_path, monkeypatch, records, cause
):
    commands = {
        "sinfo": "exit 1",
        "sbatch": "echo >>submitted; echo 7",
        # The first poll finds the accounting server down.
        "sacct": f"[ -e asked ] || {{ >asked; exit 1; }}; echo 'JobID|JobName|State\n{records}'",
    }
    for name, script in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobs, "_POLL_SECONDS", 0)
    trial = Trial(tmp_path, load_config(tiny_config), prepare(tiny_config))
    for submissions in (1, 2):
        assert list(jobs.run_as_jobs([trial], JobsConfig(scheduler="slurm"))) == [trial]
        assert cause in trial.state["error"]
        assert len((tmp_path / "submitted").read_text()) == submissions
        trial.note("running", job="slurm://torchx/7")  # as an interrupted study leaves it
