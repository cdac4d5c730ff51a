"""Explain the score that a bundle serves for one row, from the bundle and its live state alone."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.arrays import Ragged
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.recommending.rules import PageRules
from xcrossnet_rec.bundle.request import ScoringRequest
from xcrossnet_rec.cells import Tokens
from xcrossnet_rec.columns.base import Column, Parsed, is_missing
from xcrossnet_rec.columns.encoder import Features
from xcrossnet_rec.columns.transforms import MISSING
from xcrossnet_rec.data.derive.clock import SECOND, spelled
from xcrossnet_rec.data.row_parser import ParsedRows
from xcrossnet_rec.data.scoring_input import read_parsed
from xcrossnet_rec.display import Result, Sections, figure, from_lines
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.live.follower import LiveModel
from xcrossnet_rec.live.locations import served_store
from xcrossnet_rec.serving import messages

_ORDERS = 256  # in which the columns are given their values
_ITEMS_SHOWN, _COLUMNS_SHOWN = 5, 20
_MOST_BODY_BYTES = 2**24


class ServedExplanation(Result):
    """Holds a served score, and each column's share of it."""

    def sections(self) -> Sections:
        row, output = self["row"], self["output"]
        lines = [
            {"Column": x["column"], "Value": x["value"], "Effect": figure(x["effect"], "+.4f")}
            | {"Note": x["note"] or ""}
            for at, x in enumerate(row["effects"])
            if at < _COLUMNS_SHOWN or x["note"]
        ]
        item = f", item {row['item']}" if "item" in row else ""
        title = f"Row {row['number']}{item}: {output} {row[output]:.6g} for {self['task']!r}"
        scale = "logit" if output == "probability" else output
        remarks = [
            f"The effects add up to this row's {scale} less that of {self['baseline']}, whose "
            f"{output} is {row['typical']:.4g}.",
            self["store"] and f"The events and items in {self['store']} count.",
            self["state"] and f"The state reaches {self['state']}.",
        ]
        table = from_lines(lines, "Column", "Value", "Note")
        return {title: table, **dict.fromkeys(filter(None, remarks))}


def explain_bundle(
    path: Path, source: Any, number: int, task: str | None, store: str | Path | None
) -> dict[str, Any]:
    live = LiveModel(Bundle(path), served_store(path, store))
    live.catch_up()
    model = live.current
    if not model.has_ranker:
        raise UserError(
            f"explain takes a bundle that scores rows, and {path} has only a retriever. Each item "
            "of a page has a `source`, which says what found it."
        )
    if task is not None and task not in model.task_names:
        raise UserError(f"--task is '{task}', and it predicts: {', '.join(model.task_names)}.")
    at, about = model.task_names.index(task) if task else 0, dict[str, Any]()
    if (body := {"rows": model.example} if source is None else _as_body(source)) is None:
        parsed = _row_of_file(model, source, number)
        features = model.encoder.transform(parsed.columns)
    else:
        request, about = _row_of_request(model, body, number)
        features, parsed = model.encode(request), model.parse_whole(request.whole_rows())

    output, scores = model.tasks[at].output, model.network(model.encoder.combine(features), 1)
    shares, typical = _shapley(model, features, at)
    unknown = dict(zip(model.oov_columns, scores.oov[0].tolist(), strict=True))
    effects: list[dict[str, Any]] = [
        {"column": one.name, "value": _spelled(one, parsed.columns[one.name]), "effect": share}
        | {"note": _note(model, one, parsed.columns[one.name], unknown.get(one.name, 0))}
        for one, share in zip(model.reader.schema.inputs, shares.tolist(), strict=True)
    ]
    return ServedExplanation(
        bundle=model.id,
        model=model.manifest.model,
        task=model.task_names[at],
        output=output,
        baseline="a typical row" if model.profile else "a row with no values",
        state=live.end and spelled(int(live.end * SECOND)),
        store=live.store.location if any(live.store.head()[1:]) else None,
        row={"number": number, **about, output: scores.predictions[0, at].item()}
        | {"typical": typical, "effects": sorted(effects, key=lambda one: -abs(one["effect"]))},
    )


def _as_body(source: Any) -> Mapping[str, Any] | None:
    """Tell a request from a file of rows."""
    if isinstance(source, Mapping):
        return source
    is_file = isinstance(source, str | Path) and Path(source).is_file()
    if is_file and Path(source).stat().st_size <= _MOST_BODY_BYTES:
        with suppress(ValueError, RecursionError):
            body = json.loads(Path(source).read_bytes())
            if isinstance(body, dict) and body.keys() & {"rows", "candidates", "context"}:
                return body
    return None


def _row_of_request(
    model: Bundle, body: Mapping[str, Any], number: int
) -> tuple[ScoringRequest, dict[str, Any]]:
    """Return one of its rows or candidates, or else the item at that place of its page."""
    context, about = body.get("context"), {}
    route = "predict" if "rows" in body else "rank" if "candidates" in body else "recommend"
    rows = body.get("rows", body.get("candidates"))
    if route == "recommend":
        rules = {key: body[key] for key in body.keys() - {"context", "explore"}}
        if unknown := sorted(rules.keys() - messages.RecommendRequest.model_fields):
            raise UserError(f"A request has no key {unknown[0]!r}. Give `rows` or `candidates`.")
        page = model.recommend(context, PageRules.read(model.items, **rules))
        rows = [one["item"] for one in page.items]
    if not isinstance(rows, list):
        raise UserError("Give a request's rows or candidates as a list.")
    if number >= len(rows):
        raise UserError(f"--row is {number}, counted from 0, and the request has {len(rows):,}.")
    model.encode(model.request_of(route, context, rows))  # so that a fault is named by its own row
    if not isinstance(rows[number], Mapping):
        about["item"] = rows[number]
    return model.request_of(route, context, [rows[number]]), about


def _row_of_file(model: Bundle, source: Any, number: int) -> ParsedRows:
    before = 0
    for rows, _ in read_parsed(model.reader.row_parser(labelled=False), source):
        if number < before + rows.size:
            return rows.take(np.array([number - before]))
        before += rows.size
    raise UserError(f"--row is {number}, counted from 0, and there are {before:,} rows.")


def _shapley(model: Bundle, row: Features, task: int) -> tuple[NDArray[np.float64], float]:
    """Return each column's share of the row's logit or estimate, and the typical prediction.

    Typical rows are turned into `row` a column at a time, each in an order and in its reverse.
    """
    schema = model.reader.schema
    if model.profile:
        typical = model.profile.typical_features(row)
    else:
        blank = {one.name: one.parse([None], schema.format) for one in schema.inputs}
        typical = model.encoder.transform(blank)
    places = {one.name: at for at, one in enumerate(schema.inputs)}
    owners = {x.key: places[x.input] for x in model.encoder.transforms if x.key in typical}
    pools = {key: _after(row[key], typical[key]) for key in owners}
    donors = {key: 1 + np.arange(_ORDERS) // 2 % len(typical[key]) for key in owners}
    turns = np.random.default_rng(0).random((_ORDERS // 2, len(places))).argsort(axis=1)
    turns = np.stack([turns, len(places) - 1 - turns], axis=1).reshape(_ORDERS, -1)

    def predictions(done: int) -> NDArray[np.float64]:
        mixed = {x: pools[x][donors[x] * (turns[:, at] >= done)] for x, at in owners.items()}
        return model.network(model.encoder.combine(mixed), _ORDERS).predictions[:, task]

    path = np.stack([predictions(done) for done in range(len(places) + 1)], axis=1)
    if is_probability := model.tasks[task].output == "probability":
        path = np.log(path.clip(1e-300) / (1 - path).clip(1e-16))
    start = path[:, 0].mean()
    shares = np.take_along_axis(np.diff(path), turns, axis=1).mean(axis=0)
    return shares, float(1 / (1 + np.exp(-start)) if is_probability else start)


def _after(own: Any, others: Any) -> Any:
    """Return the row's feature at place 0, and the others after it."""
    if not isinstance(own, Ragged):
        return np.concatenate([own, others])
    items = np.concatenate([own.flat(), others.flat()])
    return Ragged.of(items, np.concatenate([own.lengths, others.lengths]))


def _spelled(column: Column, cell: Parsed) -> str:
    if is_missing(cell)[0]:
        return "(empty)" if column.is_jagged else MISSING
    if isinstance(cell, Tokens):
        texts = [text or MISSING for text in cell.values.take(cell.codes).to_pylist()]
        more = f"... ({len(texts):,} in all), " * (len(texts) > _ITEMS_SHOWN)
        return more + ", ".join(text[:40] for text in texts[-_ITEMS_SHOWN:])
    if cell.ndim > 1:
        return "(a vector)"
    return spelled(int(cell[0] * SECOND)) if column.datatype == "FP64" else f"{cell[0]:,.7g}"


def _note(model: Bundle, column: Column, cell: Parsed, unknown: float) -> str | None:
    """Say what training never saw."""
    trained = model.trained("column", column.name)
    if is_missing(cell)[0]:
        return "never missing in training" if trained and not trained.missing else None
    if unknown:
        return f"{unknown:.0%} unknown to the model" if column.is_jagged else "unknown to the model"
    if trained and trained.quantiles and not column.width:
        low, high = trained.quantiles[0], trained.quantiles[-1]
        if not low <= cell[0] <= high:  # type: ignore[index]
            return f"outside training's {low:,.6g} to {high:,.6g}"
    return None
