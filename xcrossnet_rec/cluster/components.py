"""Define the TorchX components, which are registered as `xcrossnet.train` and so on.

TorchX builds each command line from the signature and the docstring, and takes only plain types.
"""

from torchx.specs import AppDef

from xcrossnet_rec.cluster.job import parse_size
from xcrossnet_rec.cluster.submission import Submission, one_message
from xcrossnet_rec.config import Config
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.models.registry import one_process_cause


def train(
    *overrides: str,
    config: str,
    out: str,
    j: str = "1x1",
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    h: str = "",
    image: str = "",
    mounts: str = "",
    env: str = "",
    max_retries: int = 0,
    requeues: int = 0,
    port: int = 0,
    devices: str = "",
) -> AppDef:
    """Train on NODESxRANKS. Submitted again, the job resumes.

    Args:
        overrides: key=value overrides of the config, after `--`
        config: a YAML config, which is read here and sent to the nodes
        out: the run folder, on storage that every node shares
        j: NODESxRANKS, as in 4x8 for four nodes of eight ranks
        cpu: CPUs a node; 0 asks for 4 a rank
        gpu: GPUs a node
        memMB: megabytes of memory a node; 0 asks for 16,000 a rank
        h: a TorchX host type, in place of cpu, gpu and memMB
        image: a container image with xcrossnet-rec installed
        mounts: for a container, as in type=volume,src=CLAIM,dst=/shared
        env: the ranks' environment, as in NCCL_DEBUG=INFO,OTHER=1
        max_retries: restarts on the same nodes, after a rank has died or stuck
        requeues: times that the scheduler starts a failed job anew
        port: where the nodes meet, on node 0; 0 picks one by the job's id
        devices: network devices a node, as in vpc.amazonaws.com/efa=4 or rdma/ib=1
    """
    with one_message():
        request = Submission(
            j, cpu, gpu, memMB, h, image, mounts, env, max_retries, requeues, port, devices
        )
        settings = request.config(config, overrides)
        _check_ranks(settings, j)
        return request.app(["train", f"--out={out}"], settings, writes=out)


def prepare(
    *overrides: str,
    config: str,
    cpu: int = 8,
    memMB: int = 0,
    h: str = "",
    image: str = "",
    mounts: str = "",
    env: str = "",
    requeues: int = 0,
) -> AppDef:
    """Fit the encoder and write the encoded shards on one node, so that no GPU waits for them.

    Args:
        overrides: key=value overrides of the config, after `--`
        config: a YAML config, which is read here and sent to the node
        cpu: CPUs
        memMB: megabytes of memory; 0 asks for 16,000
        h: a TorchX host type, in place of cpu and memMB
        image: a container image with xcrossnet-rec installed
        mounts: for a container, as in type=volume,src=CLAIM,dst=/shared
        env: the environment, as in NAME=value,OTHER=1
        requeues: times that the scheduler starts a failed job anew
    """
    with one_message():
        request = Submission("1x1", cpu, 0, memMB, h, image, mounts, env, requeues=requeues)
        settings = request.config(config, overrides)
        return request.app(["prepare"], settings, writes=settings.data.cache)


def export(
    *options: str,
    run: str,
    out: str,
    cpu: int = 0,
    memMB: int = 0,
    h: str = "",
    image: str = "",
    mounts: str = "",
    env: str = "",
    requeues: int = 0,
) -> AppDef:
    """Write a run's serving bundle, on one node.

    Args:
        options: further options of `xcrossnet export`, after `--`
        run: the run folder
        out: the bundle folder
        cpu: CPUs; 0 asks for 4
        memMB: megabytes of memory; 0 asks for 16,000
        h: a TorchX host type, in place of cpu and memMB
        image: a container image with xcrossnet-rec installed
        mounts: for a container, as in type=volume,src=CLAIM,dst=/shared
        env: the environment, as in NAME=value,OTHER=1
        requeues: times that the scheduler starts a failed job anew
    """
    with one_message():
        request = Submission("1x1", cpu, 0, memMB, h, image, mounts, env, requeues=requeues)
        return request.app(["export", f"--out={out}", *options, "--", run], writes=out)


def doctor(
    shared: str = ".",
    j: str = "1x2",
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    h: str = "",
    image: str = "",
    mounts: str = "",
    env: str = "",
    port: int = 0,
    devices: str = "",
) -> AppDef:
    """Check a cluster: collectives, shared storage, sharded training, saving and resuming.

    Args:
        shared: a folder on the storage that runs will use
        j: NODESxRANKS, as in 4x8 for four nodes of eight ranks
        cpu: CPUs a node; 0 asks for 4 a rank
        gpu: GPUs a node
        memMB: megabytes of memory a node; 0 asks for 16,000 a rank
        h: a TorchX host type, in place of cpu, gpu and memMB
        image: a container image with xcrossnet-rec installed
        mounts: for a container, as in type=volume,src=CLAIM,dst=/shared
        env: the ranks' environment, as in NCCL_DEBUG=INFO,OTHER=1
        port: where the nodes meet, on node 0; 0 picks one by the job's id
        devices: network devices a node, as in vpc.amazonaws.com/efa=4 or rdma/ib=1
    """
    with one_message():
        request = Submission(j, cpu, gpu, memMB, h, image, mounts, env, port=port, devices=devices)
        return request.app(["doctor", "--distributed", f"--shared={shared}"], writes=shared)


def daily(
    *overrides: str,
    config: str,
    out: str,
    bundle: str,
    j: str = "1x1",
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    h: str = "",
    image: str = "",
    mounts: str = "",
    env: str = "",
    max_retries: int = 0,
    requeues: int = 0,
    port: int = 0,
    devices: str = "",
) -> AppDef:
    """Prepare, train, gate and export one day, as `xcrossnet retrain` does. Safe to submit twice.

    Args:
        overrides: after `--`: key=value overrides, and that command's options as --name=value
        config: a YAML config, which is read here and sent to the nodes
        out: the day's run folder, beside the earlier days', on storage that every node shares
        bundle: the bundle folder that is served
        j: NODESxRANKS, as in 4x8 for four nodes of eight ranks
        cpu: CPUs a node; 0 asks for 4 a rank
        gpu: GPUs a node
        memMB: megabytes of memory a node; 0 asks for 16,000 a rank
        h: a TorchX host type, in place of cpu, gpu and memMB
        image: a container image with xcrossnet-rec installed
        mounts: for a container, as in type=volume,src=CLAIM,dst=/shared
        env: the ranks' environment, as in NCCL_DEBUG=INFO,OTHER=1
        max_retries: restarts on the same nodes, after a rank has died or stuck
        requeues: times that the scheduler starts a failed job anew
        port: where the nodes meet, on node 0; 0 picks one by the job's id
        devices: network devices a node, as in vpc.amazonaws.com/efa=4 or rdma/ib=1
    """
    with one_message():
        request = Submission(
            j, cpu, gpu, memMB, h, image, mounts, env, max_retries, requeues, port, devices
        )
        options = [word for word in overrides if word.startswith("--")]
        if bare := [word for word in options if "=" not in word and word != "--afresh"]:
            raise UserError(f"After `--`, join an option to its value: {bare[0]}=VALUE.")
        settings = request.config(config, [word for word in overrides if word not in options])
        _check_ranks(settings, j)
        request.app(["retrain"], writes=bundle)  # the bundle, too, must outlast a container
        arguments = ["retrain", f"--out={out}", f"--bundle={bundle}", *options]
        return request.app(arguments, settings, writes=out)


def _check_ranks(settings: Config, j: str) -> None:
    if (cause := one_process_cause(settings)) and parse_size(j) != (1, 1):
        raise UserError(f"{cause} runs in one process. Use -j 1x1, or change it.")
