"""`train.init_from`: the run that another continues, and what it hands over."""

import shutil
from pathlib import Path
from typing import Any

import torch

from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.config import Config
from xcrossnet_rec.data.store.dataset import ColumnDrift, Prepared
from xcrossnet_rec.errors import DamagedFile, UserError
from xcrossnet_rec.models.registry import GBDT
from xcrossnet_rec.runs.checkpoint.manager import CheckpointManager
from xcrossnet_rec.runs.folder import RunFolder, config_changes
from xcrossnet_rec.runs.progress import Progress
from xcrossnet_rec.storage import read_versioned, write_json
from xcrossnet_rec.training.evaluation import evaluate_split
from xcrossnet_rec.training.inheritance import inherit_rows, renew_rows
from xcrossnet_rec.training.learner import Learner
from xcrossnet_rec.training.monitor import Monitor

FORMAT_VERSION = 1
REPORT = "report.json"

# No weight's meaning depends on these.
_FREE = {f"model.{key}" for key in ("dropout", "embedding_dropout", "field_dropout")}
# `prepare` checks the columns. These keys change what a label or the OOV row stands for.
_FIXED = ("model.", "data.positive", "data.missing_is_oov")
_ADAGRADS = {"adagrad", "rowwise_adagrad"}  # either's state gives the other's
_COLUMNS_SHOWN = 50


def parent_report(run: RunFolder) -> dict[str, Any] | None:
    """What a continued run found before it trained. None for a run that has no parent."""
    return read_versioned(run.parent / REPORT, FORMAT_VERSION) if run.parent.exists() else None


class Parent:
    def __init__(self, config: Config, world: World) -> None:
        """Open the run that `config` continues, or say why it cannot be. Call it on every rank."""
        self._config, self._world = config, world
        self._run = RunFolder(Path(str(config.train.init_from)).expanduser())
        self._settings, self._metrics, self._layout = world.first(self._read)
        found = CheckpointManager(self._run, 1, world).open(self._metrics["best_step"])
        if isinstance(found, DamagedFile):
            raise world.once(DamagedFile(f"train.init_from: {found} Continue an earlier run."))
        self._checkpoint = found

    def hand_over(self, learner: Learner, data: Prepared, run: RunFolder, monitor: Monitor) -> None:
        """Start `learner` where the parent stood, and leave in `run` all that it needs later."""
        settings, world = self._config.train, self._world
        optimizers = {settings.table_optimizer, self._settings.table_optimizer}
        keeps_state = len(optimizers) == 1 or optimizers == _ADAGRADS
        if not keeps_state:
            monitor.warn(
                f"train.table_optimizer was {self._settings.table_optimizer} and is now "
                f"{settings.table_optimizer}, so its state starts afresh."
            )
        world.agree(lambda: self._copy_into(learner, keeps_state))

        # Until its evicted rows are renewed, the learner is the parent, sharded anew.
        assert data.parent_valid is not None
        valid = evaluate_split(
            learner, data.parent_valid, settings.batch_size, Progress(), run.scratch, world
        )
        world.first(lambda: self._record(valid, data, run))
        monitor.say(self._describe(valid, data))

        renew_rows(learner.shards, data.fresh_rows, settings.seed, settings.table_init_std)
        with learner.shards.editing():  # from this checkpoint on, the parent may be deleted
            CheckpointManager(run, self._config.checkpoint.keep, world).save(
                learner.state(), Progress()
            )

    def _read(self) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        path = self._run.path
        if not self._run.header_file.is_file():
            raise UserError(f"train.init_from: {path} is not a run folder. Check the path.")
        config = self._run.config()
        changes = config_changes(config, self._config)
        if fixed := [changes[k] for k in changes if k.startswith(_FIXED) and k not in _FREE]:
            raise UserError(
                f"train.init_from: {path} holds another model: {'; '.join(fixed[:6])}. "
                "Keep that run's settings, or train afresh without train.init_from."
            )
        if config.model.name == GBDT:
            raise UserError("train.init_from: gbdt keeps no model to continue. Unset it.")
        if (metrics := self._run.metrics()) is None:
            raise UserError(
                f"train.init_from: {path} has not finished. Run its command again to finish it, "
                "or continue an earlier run."
            )
        return config.train, metrics, self._run.header()["layout"]

    @torch.no_grad()
    def _copy_into(self, learner: Learner, with_table_state: bool) -> None:
        checkpoint, weights = self._checkpoint, self._checkpoint.dense_weights()
        # The logits are those of down-sampled rows, so they move with the share that is kept.
        weights["base_logit"] += self._layout["logit_offset"] - learner.layout.logit_offset
        try:
            learner.model.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(
                f"train.init_from: the model's code has changed since {self._run.path} was "
                f"trained. Train afresh without train.init_from. {error}"
            ) from None
        stored = checkpoint.dense("optimizer/")
        for key, tensor in learner.optimizer.dense_state().items():
            if key in stored:
                tensor.copy_(stored[key])
        inherit_rows(learner.shards, checkpoint, with_table_state)
        if with_table_state:  # Adam's count must not run ahead of its moments
            learner.optimizer.tables.steps.copy_(checkpoint.pieces["table_steps"][0].map())

    def _record(self, valid: dict[str, Any], data: Prepared, run: RunFolder) -> None:
        shutil.copytree(self._run.encoder, RunFolder(run.parent).encoder)
        report = {
            "format_version": FORMAT_VERSION,
            "run": str(self._run.path.resolve()),
            "run_id": self._checkpoint.id,
            "own_valid": self._metrics["valid"],
            "valid": valid,
            "drift": [column.model_dump() for column in data.statistics.drift],
        }
        write_json(run.parent / REPORT, report)

    def _describe(self, valid: dict[str, Any], data: Prepared) -> str:
        def figures(metrics: dict[str, Any]) -> str:
            names = {"auc": "AUC", "logloss": "logloss", "calibration": "calibration"}
            known = [key for key in names if metrics[key] is not None]
            return "  ".join(f"{names[key]} {metrics[key]:.4f}" for key in known)

        return "\n".join(
            [
                f"Continuing {self._run.path}, which scores",
                f"  on its own validation rows  {figures(self._metrics['valid'])}",
                f"  on the new validation rows  {figures(valid)}",
                *_drift_lines(data.statistics.drift),
            ]
        )


def _drift_lines(drift: tuple[ColumnDrift, ...]) -> list[str]:
    """A table of the columns, those that have moved most first."""

    def movement(column: ColumnDrift) -> float:
        return (column.oov_rate or 0) + abs(column.missing_rate - column.parent_missing_rate)

    shown = sorted(drift, key=movement, reverse=True)[:_COLUMNS_SHOWN]
    width = max(len("Column"), *(len(column.name) for column in shown))
    lines = [f"{'Column':{width}}      OOV  Missing  Missing before      Added    Evicted"]
    for column in shown:
        line = f"{column.missing_rate:9.2%}{column.parent_missing_rate:16.2%}"
        if column.oov_rate is None:
            line = f"{'':9}{line}"
        else:
            line = f"{column.oov_rate:9.2%}{line}{column.added:11,}{column.evicted:11,}"
        lines.append(f"{column.name:{width}}{line}")
    if len(drift) > len(shown):
        lines.append(f"The run's parent/{REPORT} has the other {len(drift) - len(shown):,}.")
    return lines
