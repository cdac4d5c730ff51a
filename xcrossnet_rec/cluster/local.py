"""Run several ranks on this machine, with no scheduler."""

from xcrossnet_rec.cluster.job import Job
from xcrossnet_rec.cluster.node import run_node


def run_locally(ranks: int, arguments: list[str]) -> None:
    """Run `xcrossnet ARGUMENTS` on so many ranks, which share this process's terminal.

    A failure is raised as one `UserError`, which the ranks have not printed.
    """
    run_node(Job(arguments, ranks_per_node=ranks))
