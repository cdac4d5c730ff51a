"""What `init` chooses for histories, several tasks and plain tables."""

from xcrossnet_rec import load_config
from xcrossnet_rec.data.init.recipe import recipe

COLUMNS = {"item": "category"}


def data(**keys):
    return load_config({"data": {"columns": COLUMNS} | keys}).data


def test_a_history_gets_wider_vectors_and_more_decay_but_no_trees():
    columns = COLUMNS | {"seen": {"kind": "sequence", "target": "item"}}
    plain, with_history = recipe(200_000, data()), recipe(200_000, data(columns=columns))
    assert with_history["model"]["embedding_dim"] > plain["model"]["embedding_dim"]
    assert with_history["train"]["table_decay"] > plain["train"]["table_decay"]
    assert ("blend" in plain, "blend" in with_history) == (True, False)
    assert "blend" not in recipe(1000, data()) | recipe(10**7, data())


def test_rare_outcomes_weigh_more_up_to_a_limit():
    rates = {"click": 0.5, "long": 0.4, "like": 0.07, "follow": 0.0}
    labels = dict.fromkeys(rates, "binary") | {"seconds": "number"}
    chosen = recipe(200_000, data(labels=labels), rates)["data"]["labels"]
    weights = {name: keys["weight"] for name, keys in chosen.items()}
    assert weights == {"long": 1, "like": 4, "follow": 8, "seconds": 0.3}
