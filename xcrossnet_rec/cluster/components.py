"""Define the TorchX components, which are registered as `xcrossnet.train` and so on.

TorchX builds each command line from the signature and the docstring, and takes only plain types.
`component` adds the options that they all share.
"""

from torchx.specs import AppDef

from xcrossnet_rec.cluster.job import parse_size
from xcrossnet_rec.cluster.submission import Submission, component
from xcrossnet_rec.config import Config
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.models.registry import one_process_cause

_FOR_RANKS = ("j", "gpu", "max_retries", "port", "devices")


@component()
def train(request: Submission, *overrides: str, config: str, out: str) -> AppDef:
    """Train on NODESxRANKS. Submitted again, the job resumes.

    Args:
        overrides: key=value overrides of the config, after `--`
        config: a YAML config, which is read here and sent to the nodes
        out: the run folder, on storage that every node shares
    """
    settings = request.config(config, overrides)
    _check_ranks(settings, request.j)
    return request.app(["train", f"--out={out}"], settings, writes=out)


@component(without=_FOR_RANKS, cpu=8)
def prepare(request: Submission, *overrides: str, config: str) -> AppDef:
    """Fit the encoder and write the encoded shards on one node, so that no GPU waits for them.

    Args:
        overrides: key=value overrides of the config, after `--`
        config: a YAML config, which is read here and sent to the node
    """
    settings = request.config(config, overrides)
    return request.app(["prepare"], settings, writes=settings.data.cache)


@component(without=_FOR_RANKS)
def export(request: Submission, *options: str, run: str, out: str) -> AppDef:
    """Write a run's serving bundle, on one node.

    Args:
        options: further options of `xcrossnet export`, after `--`
        run: the run folder
        out: the bundle folder
    """
    return request.app(["export", f"--out={out}", *options, "--", run], writes=out)


@component(without=("max_retries", "requeues"), j="1x2")
def doctor(request: Submission, shared: str = ".") -> AppDef:
    """Check a cluster: collectives, shared storage, sharded training, saving and resuming.

    Args:
        shared: a folder on the storage that runs will use
    """
    return request.app(["doctor", "--distributed", f"--shared={shared}"], writes=shared)


@component()
def daily(request: Submission, *overrides: str, config: str, out: str, bundle: str) -> AppDef:
    """Prepare, train, gate and export one day, as `xcrossnet retrain` does. Safe to submit twice.

    Args:
        overrides: after `--`: key=value overrides, and that command's options as --name=value
        config: a YAML config, which is read here and sent to the nodes
        out: the day's run folder, beside the earlier days', on storage that every node shares
        bundle: the bundle folder that is served
    """
    options = [word for word in overrides if word.startswith("--")]
    if bare := [word for word in options if "=" not in word and word != "--afresh"]:
        raise UserError(f"After `--`, join an option to its value: {bare[0]}=VALUE.")
    settings = request.config(config, [word for word in overrides if word not in options])
    _check_ranks(settings, request.j)
    request.app(["retrain"], writes=bundle)  # the bundle, too, must outlast a container
    arguments = ["retrain", f"--out={out}", f"--bundle={bundle}", *options]
    return request.app(arguments, settings, writes=out)


@component()
def stream(request: Submission, *overrides: str, config: str, out: str, bundle: str) -> AppDef:
    """Train on data.train as it grows, as `xcrossnet stream` does. Submitted again, it resumes.

    Args:
        overrides: after `--`: key=value overrides, and --until-idle
        config: a YAML config, which is read here and sent to the nodes
        out: the stream's run folder, on storage that every node shares
        bundle: the bundle folder that is served
    """
    options = [word for word in overrides if word == "--until-idle"]
    settings = request.config(config, [word for word in overrides if word not in options])
    _check_ranks(settings, request.j)
    request.app(["stream"], writes=bundle)  # the bundle, too, must outlast a container
    arguments = ["stream", f"--out={out}", f"--bundle={bundle}", *options]
    return request.app(arguments, settings, writes=out)


def _check_ranks(settings: Config, j: str) -> None:
    if (cause := one_process_cause(settings)) and parse_size(j) != (1, 1):
        raise UserError(f"{cause} runs in one process. Use -j 1x1, or change it.")
