"""Real ranks for tests, forked from a server that has already paid for importing TorchRec."""

import multiprocessing
import os
import traceback
from contextlib import ExitStack
from multiprocessing.connection import wait

from xcrossnet_rec.cluster.node import reserved_port

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["xcrossnet_rec.training.job", "torch._dynamo"])


class Ranks:
    """`function(*args)` running on `count` processes, in the environment that torchrun gives."""

    def __init__(self, count, function, *args, per_node=None):
        self._held = ExitStack()
        port = self._held.enter_context(reserved_port())
        per_node = per_node or count
        self.processes, self._pipes = [], []
        for rank in range(count):
            environment = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "GLOO_SOCKET_IFNAME": "lo",
                "WORLD_SIZE": count,
                "RANK": rank,
                "LOCAL_WORLD_SIZE": per_node,
                "LOCAL_RANK": rank % per_node,
            }
            ours, theirs = CONTEXT.Pipe(duplex=False)
            process = CONTEXT.Process(target=_rank, args=(environment, theirs, function, args))
            process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)

    def outcomes(self, timeout=600):
        """Each rank's result, or the exception it raised. A killed rank gives an EOFError."""
        outcomes = {}
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in outcomes]:
                ready = wait(waiting, timeout)
                assert ready, "the ranks hang"
                for pipe in ready:
                    try:
                        outcomes[pipe] = pipe.recv()
                    except EOFError as error:
                        outcomes[pipe] = error
        finally:
            for process in self.processes:
                process.kill()
                process.join()
            self._held.close()
        return [outcomes[pipe] for pipe in self._pipes]


def run_ranks(count, function, *args, per_node=None):
    """Each rank's result of a module-level function. Raises what the lowest failing rank raised."""
    outcomes = Ranks(count, function, *args, per_node=per_node).outcomes()
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def train_each(jobs):
    """For `run_ranks`: train each `(config, out)` in turn, in one process group."""
    import torch.distributed as dist

    from xcrossnet_rec import train

    dist.init_process_group("gloo")
    return [train(config, out, quiet=True) for config, out in jobs]


def _rank(environment, pipe, function, args):
    os.environ.update({name: str(value) for name, value in environment.items()})
    try:
        pipe.send(function(*args))
    except Exception as error:
        error.add_note(traceback.format_exc())
        pipe.send(error)
    os._exit(0)
