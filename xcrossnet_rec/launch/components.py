"""The TorchX components, registered as `xcrossnet.train` and so on.

TorchX builds each command line from the signature and the docstring, and takes only plain types.
"""

from torchx.specs import AppDef

from xcrossnet_rec.errors import UserError
from xcrossnet_rec.launch.job import parse_size
from xcrossnet_rec.launch.submission import Request, one_message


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
    """
    with one_message():
        request = Request(j, cpu, gpu, memMB, h, image, mounts, env, max_retries, requeues, port)
        settings = request.config(config, overrides)
        alone = {
            "sharding.type=none": settings.sharding.type == "none",
            "model.name=gbdt": settings.model.name == "gbdt",
        }
        for setting, is_set in alone.items():
            if is_set and parse_size(j) != (1, 1):
                raise UserError(f"{setting} runs in one process. Use -j 1x1, or change it.")
        return request.app(["train", f"--out={out}"], settings, writes=out)
