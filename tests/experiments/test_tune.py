import shutil

import pytest
from typer.testing import CliRunner

import xcrossnet_rec
from xcrossnet_rec import UserError, load_config, tune
from xcrossnet_rec.cli import app
from xcrossnet_rec.data.store.shards import Split
from xcrossnet_rec.experiments import search_space, tuning
from xcrossnet_rec.models.registry import BASELINE_MODELS, RETRIEVERS, model_names


@pytest.fixture(scope="module")
def slow_learner(shop):
    space = {"train.dense_lr": {"low": 1e-5, "high": 0.1, "log": True}, "model.hidden": [[], [8]]}
    train = {"dense_lr": 1e-4, "batch_size": 450, "epochs": 3}
    return load_config(shop, {"train": train, "tune": {"space": space, "trials": 6}})


@pytest.fixture(scope="module", autouse=True)
def prune_early():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "_TRIALS_BEFORE_PRUNING", 1)
        patch.setattr(tuning, "_RANDOM_TRIALS", 3)
        yield


@pytest.fixture(scope="module")
def searched(slow_learner, tmp_path_factory):
    """A search's folder and result, and the shards that it read."""
    out, read, batches = tmp_path_factory.mktemp("search"), set(), Split.batches

    def watched(split, *arguments, **options):
        read.update(shard.name for shard in split.shards)
        return batches(split, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Split, "batches", watched)
        return out, tune(slow_learner, out, quiet=True), read


def test_it_improves_prunes_and_writes_a_config_that_repeats_the_result(searched, tmp_path):
    out, search, _ = searched
    first, best = search["trials"][0], search["trials"][search["best"]]
    assert first["settings"] == {}
    assert best["value"] < first["value"] - 0.01
    pruned = [trial for trial in search["trials"] if trial["status"] == "pruned"]
    assert min(len(trial["curve"]) for trial in pruned) == 2
    metrics = xcrossnet_rec.train(out / "best.yaml", tmp_path, quiet=True)
    assert metrics["valid"]["logloss"] == best["value"]
    assert "test" in metrics


def test_test_rows_cut_from_the_training_file_are_not_read(searched, slow_learner):
    splits = xcrossnet_rec.prepare(slow_learner).splits
    names = {name: {shard.name for shard in split.shards} for name, split in splits.items()}
    assert searched[2] == names["train"] | names["valid"]
    assert not searched[2] & names["test"]


def test_a_test_file_is_not_opened_and_the_validation_rows_stay_the_same(slow_learner, tmp_path):
    test = tmp_path / "test.csv"
    config = load_config(slow_learner, {"data.test": str(test)})
    (tmp_path / "config.yaml").write_text(config.to_yaml(), "utf-8")
    arguments = ["tune", str(tmp_path / "config.yaml"), "--trials=1", f"--out={tmp_path / 'out'}"]
    shown = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    shutil.copy(slow_learner.data.train, test)
    metrics = xcrossnet_rec.train(tmp_path / "out/best.yaml", tmp_path / "run", quiet=True)
    assert f"validation logloss is {metrics['valid']['logloss']:.5f}" in shown
    assert metrics["test"]["rows"] == 1500


def test_an_interrupted_search_ends_as_an_unbroken_one(
    searched, slow_learner, tmp_path, monkeypatch
):
    def interrupting(config, out, on_validation, **options):
        def validated(step, metrics):
            on_validation(step, metrics)
            if out.name == "trial-4":
                raise KeyboardInterrupt

        return xcrossnet_rec.train(config, out, on_validation=validated, **options)

    with monkeypatch.context() as patch:
        patch.setattr(tuning, "train", interrupting)
        with pytest.raises(UserError, match="Run the same command again"):
            tune(slow_learner, tmp_path, quiet=True)
    resumed = tune(slow_learner, tmp_path, quiet=True)
    for ours, theirs in zip(resumed["trials"], searched[1]["trials"], strict=True):
        assert ours | {"seconds": 0} == theirs | {"seconds": 0}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epochs=9", "a search with another config"),
        ("tune.metric=auc", r"another tune\.metric"),
        ("tune.space.train.dense_lrr=[1]", "Did you mean 'dense_lr'"),
        ("tune.space.model.dropout={low: 0, high: 2}", r"model\.dropout"),
        ("tune.space.model.dropout={low: 0, high: 0.5, log: true}", "log needs a low above 0"),
        ("tune.space.data.split.seed=[1, 2]", "same validation rows"),
    ],
)
def test_mistakes_are_refused(searched, slow_learner, override, message):
    before = (searched[0] / "search.json").read_bytes()
    with pytest.raises(UserError, match=message):
        tune(slow_learner, searched[0], [override])
    assert (searched[0] / "search.json").read_bytes() == before


@pytest.mark.parametrize(
    ("decay", "ends"), [(0, (1e-6, 1e-2)), (0.006, (0.0012, 0.03)), (0.5, (0.02, 0.5))]
)
def test_the_default_space_searches_around_the_configs_decay(tiny_config, decay, ends):
    config = load_config(tiny_config, {"train.table_decay": decay})
    values = search_space.default_space(config)["train.table_decay"]
    assert (values.low, values.high) == ends


def test_every_model_has_a_sound_default_space():
    events = {"labels": {"item": "next_item"}, "group": "user"}
    for name in (name for name in model_names() if name not in BASELINE_MODELS):  # only counts
        config = load_config(
            {"model": {"name": name}, "data": events if name in RETRIEVERS else {}}
        )
        space = search_space.default_space(config)
        search_space.check_space(config, space)
        assert len(space) >= 4
