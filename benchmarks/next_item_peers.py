"""RecTools' SASRec and implicit's ALS on a log. benchmarks.next_item_rivals runs this file.

    next_item_peers.py MODEL EVENTS.npz OUT.npz

Each user's last event tests, and the one before validates. Each model is kept where its validation
NDCG is best, and its clock runs only while it trains. It needs the peers' environment.
"""

import copy
import json
import logging
import sys
import time
import warnings

import numpy as np

TOP = 10
HELD_OUT = {"valid": 2, "test": 1}  # the event's place from the end of its user's sequence
SASREC = {
    **{"n_factors": 64, "n_blocks": 1, "n_heads": 1, "session_max_len": 50},
    **{"loss": "softmax", "dropout_rate": 0.4, "lr": 0.002, "batch_size": 128},
}
EPOCHS_A_CHECK, PATIENCE, MAX_EPOCHS = 2, 2, 200
ALS = [(256, 30.0, 30.0), (256, 100.0, 100.0), (512, 100.0, 100.0)]


class Log:
    """Events in order of user, then of time. Users are numbered from 0, and so are items."""

    def __init__(self, path):
        arrays = np.load(path)
        self.users, self.items = arrays["users"], arrays["items"]
        ends = np.cumsum(np.bincount(self.users))
        self.from_end = ends[self.users] - np.arange(len(self.users))
        self.user_count = len(ends)

    def before(self, split):
        return self.from_end > HELD_OUT[split]

    def metrics(self, pages, split):
        """Each user's hit and NDCG, for pages [users, TOP] of items. Every model is scored here."""
        hits = pages == self.items[self.from_end == HELD_OUT[split]][:, None]
        return {"recall": hits.sum(1), "ndcg": hits @ (1 / np.log2(np.arange(TOP) + 2))}

    def ndcg(self, pages, split):
        return float(self.metrics(pages, split)["ndcg"].mean())


def sasrec(log):
    import pandas as pd
    import torch
    from pytorch_lightning import Trainer
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel
    from rectools.models.nn.transformers.lightning import TransformerLightningModule

    class SkipsPadding(TransformerLightningModule):
        """RecTools' own loss, without the logits of padding, which it computes and then ignores."""

        def training_step(self, batch, batch_idx):
            items = self.torch_model.item_model.get_all_embeddings()
            real = batch["y"] != 0
            states = self.torch_model.encode_sessions(batch, items)[real]
            loss = torch.nn.functional.cross_entropy(states @ items.T, batch["y"][real])
            if self.global_step == 0:
                self.eval()
                with torch.no_grad():
                    few = {name: values[:8] for name, values in batch.items()}
                    states = self.torch_model.encode_sessions(few, items)[real[:8]]
                    ours = torch.nn.functional.cross_entropy(states @ items.T, few["y"][real[:8]])
                    own = self.loss_calculator(self.get_batch_logits(few), few["y"], few["yw"])
                torch.testing.assert_close(ours, own)
                self.train()
            return loss

    def dataset(split):
        rows = np.flatnonzero(log.before(split))
        frame = {"user_id": log.users[rows], "item_id": log.items[rows], "weight": 1.0}
        return Dataset.construct(pd.DataFrame(frame | {"datetime": pd.to_datetime(rows, unit="s")}))

    def pages(split):
        found = model.recommend(np.arange(log.user_count), datasets[split], TOP, filter_viewed=True)
        top = np.full((log.user_count, TOP), -1)
        top[found["user_id"], found["rank"] - 1] = found["item_id"]
        return top

    def quiet_trainer():
        return Trainer(
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    datasets = {split: dataset(split) for split in HELD_OUT}
    model = SASRecModel(
        **SASREC, lightning_module_type=SkipsPadding, get_trainer_func=quiet_trainer
    )
    curve, seconds = [], 0.0
    for epochs in range(EPOCHS_A_CHECK, MAX_EPOCHS + 1, EPOCHS_A_CHECK):
        began = time.process_time()
        model.fit_partial(datasets["valid"], EPOCHS_A_CHECK, EPOCHS_A_CHECK)
        seconds += time.process_time() - began
        top = pages("valid")
        curve.append({"setting": f"{epochs} epochs", "seconds": seconds})
        curve[-1]["ndcg"] = log.ndcg(top, "valid")
        print(curve[-1], flush=True)
        best = max(curve, key=lambda point: point["ndcg"])
        if best is curve[-1]:
            valid, weights = top, copy.deepcopy(model.lightning_model.state_dict())
        elif len(curve) - 1 - curve.index(best) == PATIENCE:
            break
    model.lightning_model.load_state_dict(weights)
    return curve, valid, pages("test")


def als(log):
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix

    def matrix(split):
        rows = log.before(split)
        cells = (np.ones(rows.sum(), np.float32), (log.users[rows], log.items[rows]))
        return csr_matrix(cells, shape=(log.user_count, log.items.max() + 1))

    users, curve = np.arange(log.user_count), []
    for factors, regularization, alpha in ALS:
        model = AlternatingLeastSquares(
            factors, regularization, alpha, num_threads=1, random_state=0
        )
        began = time.process_time()
        model.fit(matrix("valid"), show_progress=False)
        seconds = time.process_time() - began
        top = model.recommend(users, matrix("valid"), TOP)[0]
        setting = f"{factors} factors, regularisation {regularization:g}, alpha {alpha:g}"
        curve.append({"setting": setting, "seconds": seconds, "ndcg": log.ndcg(top, "valid")})
        print(curve[-1], flush=True)
        if max(curve, key=lambda point: point["ndcg"]) is curve[-1]:
            valid, best = top, model
    # Like the others, it knows the validation event when it is tested.
    return curve, valid, best.recommend(users, matrix("test"), TOP, recalculate_user=True)[0]


def main():
    model, events, out = sys.argv[1:]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    curve, valid, test = {"sasrec": sasrec, "als": als}[model](Log(events))
    np.savez(out, curve=json.dumps(curve), valid=valid, test=test)


if __name__ == "__main__":
    main()
