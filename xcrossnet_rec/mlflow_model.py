"""A bundle as an MLflow model. Logged models name this module, so it keeps its name."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from xcrossnet_rec import __version__
from xcrossnet_rec.bundle.manifest import Manifest
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.tracking import MlflowRun, import_mlflow
from xcrossnet_rec.scoring import Scorer, open_model
from xcrossnet_rec.storage import explained_os_errors


@explained_os_errors()
def log_bundle(bundle: str | Path, run: str | Path) -> str:
    """Log a bundle as a model of `run`'s MLflow run. Returns a URI for `mlflow.pyfunc.load_model`.

    The model holds no pickle and no code, and takes a data frame of raw rows.
    """
    bundle = Path(bundle)
    Manifest.read(bundle).verify(bundle)
    mlflow, twin = import_mlflow(), MlflowRun.of(RunFolder(run))
    with TemporaryDirectory() as scratch:
        mlflow.pyfunc.save_model(
            scratch,
            loader_module=__name__,
            data_path=str(bundle.resolve()),
            pip_requirements=[f"xcrossnet-rec[mlflow]=={__version__}"],
        )
        try:
            model = twin.client.create_logged_model(twin.experiment_id, "bundle", twin.id)
            twin.client.log_model_artifacts(model.model_id, scratch)
            twin.client.finalize_logged_model(model.model_id, "READY")
            twin.client.log_outputs(twin.id, [mlflow.entities.LoggedModelOutput(model.model_id, 0)])
        except mlflow.MlflowException as error:
            raise UserError(f"Cannot log {bundle} to MLflow: {error}") from None
    return str(model.model_uri)


class _Model:
    def __init__(self, path: str) -> None:
        opened = open_model(path)
        self._scorer, self._outputs = Scorer(opened), opened.outputs

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """A data frame with the columns that `xcrossnet predict` writes."""
        import pandas

        by_task = list(self._scorer.predict_tasks(model_input).values())
        columns = {name: by_task[task] for name, task in self._outputs.items()}
        is_frame = isinstance(model_input, pandas.DataFrame)
        return pandas.DataFrame(columns, index=model_input.index if is_frame else None)


def _load_pyfunc(path: str) -> _Model:
    """What MLflow calls."""
    return _Model(path)
