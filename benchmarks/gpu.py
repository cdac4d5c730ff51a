"""Whole training steps on one GPU, beside plain PyTorch and TorchRec's DLRM.

    python -m benchmarks.gpu                          at most ten minutes
    python -m benchmarks.gpu --batch 64 --steps 2     a trial of the script, on a CPU too

The rows are random ids in Criteo's shape, made in memory, so it reads no file. Every step copies
its batch to the GPU. Compiled runs come last, and are left out when the time is up.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from benchmarks import plain
from xcrossnet_rec import load_config
from xcrossnet_rec.cluster.world import World, join
from xcrossnet_rec.config import Config
from xcrossnet_rec.data.layout import Layout, Rows, SparseField
from xcrossnet_rec.models.base import Inputs
from xcrossnet_rec.models.registry import build_model
from xcrossnet_rec.tasks.binary import BinaryTask
from xcrossnet_rec.training.engine import Engine
from xcrossnet_rec.training.library_logs import quiet_libraries

M, N, K, HIDDEN = 13, 26, 20, [400, 400, 400]
MODELS = {
    "xcrossnet": {"cross_layers": 6, "product_size": 350, "attention_size": 256, "hidden": HIDDEN},
    "dcnv2": {"cross_layers": 2, "hidden": HIDDEN},
    "fcn": {},
}
H100_FLOPS = {"fp32": 67e12, "bf16": 989e12}  # NVIDIA's peak figures for the SXM card, dense
Step = Callable[[], object]


@dataclass(frozen=True)
class Case:
    model: str
    precision: str
    batch: int
    table_rows: int

    def config(self, compiled: bool = False) -> Config:
        model = {"name": self.model, "embedding_dim": K} | MODELS[self.model]
        train = {"batch_size": self.batch, "precision": self.precision, "compile": compiled}
        return load_config(
            {"data": {"columns": {"c0": "category"}}, "model": model, "train": train}
        )

    @property
    def layout(self) -> Layout:
        names = [f"c{at}" for at in range(N)]
        return Layout(
            dense=tuple(f"n{at}" for at in range(M)),
            fields=tuple(SparseField(name=name, table=name) for name in names),
            tables=dict.fromkeys(names, self.table_rows // N),
            tasks=(BinaryTask(name="label", mean=0.25),),
            positive_rate=0.25,
        )

    def batches(self) -> list[Rows]:
        """Ids fall off by a power law, as real ones do."""
        random, rows = np.random.default_rng(0), self.batch
        return [
            Rows(
                dense=random.random((rows, M), np.float32),
                ids=((self.table_rows // N) ** random.random(N * rows)).astype(np.int64) - 1,
                lengths=np.ones((N, rows), np.int32),
                targets=(random.random((rows, 1)) < 0.25).astype(np.float32),
            )
            for _ in range(4)
        ]

    def autocast(self, world: World) -> torch.autocast:
        return torch.autocast(world.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def flops_a_row(self) -> float:
        model = build_model(self.config(), self.layout).to("meta")
        groups = {
            group: torch.empty(self.batch, N, width, device="meta", requires_grad=True)
            for group, width in model.groups.items()
        }
        with FlopCounterMode(display=False) as counter:
            inputs = Inputs(torch.empty(self.batch, M, device="meta"), groups)
            model.forward_inputs(inputs).logits.sum().backward()
        return counter.get_total_flops() / self.batch


@contextmanager
def ours(case: Case, world: World, compiled: bool = False) -> Iterator[Step]:
    torch.compiler.reset()
    engine = Engine(case.config(compiled), case.layout, world)
    engine.store.initialise()
    with closing(engine.train(cycle(case.batches()))) as steps:
        yield partial(next, steps)


def _held(values: np.ndarray, world: World) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if world.device.type == "cuda" else tensor


@contextmanager
def plain_eager(case: Case, world: World) -> Iterator[Step]:
    """One `nn.Embedding` a field, and Adam. XCrossNet is its equations, the others our modules."""
    model = build_model(case.config(), case.layout).to(world.device)
    tables = nn.ModuleList(nn.Embedding(rows, K) for rows in case.layout.tables.values())
    for table in tables.to(world.device):
        nn.init.normal_(table.weight, std=0.01)
    adam = torch.optim.Adam([*model.parameters(), *tables.parameters()])
    held = [[_held(x, world) for x in (r.dense, r.ids, r.targets)] for r in case.batches()]
    batches = cycle(held)

    def step() -> None:
        dense, ids, targets = (part.to(world.device, non_blocking=True) for part in next(batches))
        vectors = torch.stack([t(x) for t, x in zip(tables, ids.view(N, -1), strict=True)], dim=1)
        with case.autocast(world):
            if case.model == "xcrossnet":
                logits = plain.xcrossnet(model.network, dense, vectors)
            else:
                logits = model.forward_inputs(Inputs(dense, {"vectors": vectors})).logits[:, 0]
        adam.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits.float(), targets[:, 0]).backward()
        adam.step()

    yield step


@contextmanager
def torchrec_dlrm(case: Case, world: World) -> Iterator[Step]:
    """TorchRec's own model, sharding and pipeline, on the same tables and an MLP as large."""
    keys = list(case.layout.tables)
    configs = [
        EmbeddingBagConfig(name=key, num_embeddings=rows, embedding_dim=K, feature_names=[key])
        for key, rows in case.layout.tables.items()
    ]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.02})
    model = DLRMTrain(DLRM(tables, M, [64, K], [*HIDDEN, 1], dense_device=world.device))
    sharded = DistributedModelParallel(model, device=world.device, init_data_parallel=False)
    dense = [p for name, p in sharded.named_parameters() if "embedding_bags" not in name]

    def forward(batch: Batch) -> object:
        with case.autocast(world):
            return sharded(batch)

    adam = torch.optim.Adam(dense, fused=True)
    pipeline = TrainPipelineSparseDist(sharded, adam, world.device, custom_model_fwd=forward)
    batches = cycle(
        Batch(
            _held(rows.dense, world),
            KeyedJaggedTensor(
                keys, _held(rows.ids, world), lengths=_held(rows.lengths.reshape(-1), world)
            ).sync(),
            _held(rows.targets[:, 0], world),
        )
        for rows in case.batches()
    )
    yield partial(pipeline.progress, batches)


def rows_a_second(step: Step, case: Case, steps: int, device: torch.device) -> float:
    """The median of three turns, after one that warms up."""
    rates, wait = [], torch.get_device_module(device).synchronize
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        rates.append(steps * case.batch / (time.perf_counter() - started))
    return sorted(rates[1:])[1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=H100_FLOPS, default=["bf16", "fp32"])
    parser.add_argument("--batch", type=int, nargs="+", default=[65536, 4096])
    parser.add_argument("--table-rows", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=20, help="a turn")
    parser.add_argument("--minutes", type=float, default=8, help="after which no run starts")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    choices = product(options.models, options.precisions, options.batch, [options.table_rows])
    cases = [Case(*choice) for choice in choices]

    print("H100 ceilings from matrix products alone (calculated):")
    for case in (case for case in cases if case.batch == options.batch[0]):
        flops = case.flops_a_row()
        ceiling = H100_FLOPS[case.precision] / flops
        name = f"{case.model:<10}{case.precision}"
        print(f"  {name}{flops / 1e6:6.1f} MFLOP a row{ceiling:15,.0f} rows/s")

    with quiet_libraries(), join(cases[0].config()) as world:
        on_gpu = world.device.type == "cuda"
        runs = [
            (case, name, run)
            for case in cases
            for name, run in [("plain", plain_eager), ("ours", ours)]
        ]
        runs += [
            (case, "TorchRec", torchrec_dlrm) for case in cases if case.model == cases[0].model
        ]
        runs += [(case, "compiled", partial(ours, compiled=True)) for case in cases if on_gpu]
        print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if on_gpu else 'CPU'}:")
        plainly = {}
        for case, name, run in runs:
            model = "dlrm" if run is torchrec_dlrm else case.model
            print(f"  {model:<10}{case.precision}{case.batch:8,}  {name:<10}", end="", flush=True)
            if time.monotonic() > deadline:
                print("left out: the time is up")
                continue
            with run(case, world) as step:
                rate = rows_a_second(step, case, options.steps, world.device)
            gain = "" if model == "dlrm" else f"{rate / plainly.setdefault(case, rate):7.2f}x plain"
            print(f"{rate:13,.0f} rows/s{gain}")
            del step
            gc.collect()


if __name__ == "__main__":
    main()
