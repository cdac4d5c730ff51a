"""Build the OpenAPI document, with the bodies that the routes read raw."""

import re
from contextlib import suppress
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.request import ScoringRequest
from xcrossnet_rec.bundle.rows import BadRows
from xcrossnet_rec.bundle.tensors import as_tensors, cell_encoder, input_tensors
from xcrossnet_rec.serving import messages
from xcrossnet_rec.serving.settings import ServerSettings

ASSETS = "/docs/assets"
"""Where Swagger UI's script and styles are served."""

_OPEN_ROUTES = frozenset({"/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json"})
_REFERENCE = "#/components/schemas/{model}"
_BODIES = {
    "predict": messages.PredictRequest,
    "rank": messages.RankRequest,
    "recommend": messages.RecommendRequest,
    "similar": messages.SimilarRequest,
    "events": messages.EventsRequest,
    "items": messages.ItemsRequest,
    "infer": messages.InferRequest,
}
_CELL_TYPES = ["string", "number", "boolean", "null"]


def is_open(path: str) -> bool:
    """Tell whether the route needs no token."""
    return path in _OPEN_ROUTES or path.startswith(f"{ASSETS}/")


def document(app: FastAPI, settings: ServerSettings, bundle: Bundle) -> dict[str, Any]:
    spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
    read_raw: tuple[Any, ...] = (*_BODIES.values(), messages.Problem)
    _, found = models_json_schema([(m, "validation") for m in read_raw], ref_template=_REFERENCE)
    schemas = spec["components"]["schemas"]
    schemas |= found["$defs"]
    schemas["PredictRequest"]["properties"]["rows"] |= {"maxItems": settings.max_rows}
    schemas["RankRequest"]["properties"]["candidates"] |= {"maxItems": settings.max_rows}
    schemas["EventsRequest"]["properties"]["events"] |= {"maxItems": settings.max_rows}
    schemas["ItemsRequest"]["properties"]["items"] |= {"maxItems": settings.max_rows}

    examples = {"name": settings.name}
    if settings.token:  # anyone may read this document, so it then tells nothing of the bundle
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    else:
        examples["version"] = bundle.manifest.id
        if bundle.has_ranker:
            _describe_rows(schemas, bundle)
        with suppress(BadRows):  # it may have no catalogue
            _describe_pages(schemas, bundle)

    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            operation["responses"]["4XX"] = {"description": "Refused", **_json("Problem")}
            operation["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                | ({"example": examples[name]} if name in examples else {})
                for name in re.findall(r"{(\w+)}", path)
            ]
            if method == "post":
                operation["responses"]["503"] = {"description": "Busy", **_json("Problem")}
                body = _BODIES[path.rpartition("/")[2]].__name__
                operation["requestBody"] = {"required": True, **_json(body)}
            if settings.token and not is_open(path):
                operation["security"] = [{"token": []}]
    return spec


def _describe_rows(schemas: dict[str, Any], bundle: Bundle) -> None:
    columns = {name: dict[str, Any](type=_CELL_TYPES) for name in bundle.reader.columns}
    for one in bundle.manifest.reading.inputs:
        if one.source in columns:
            types = [*_CELL_TYPES, "array"] if one.width else _CELL_TYPES
            columns[one.source] = {"type": types, "description": f"A {one.kind}."}
    schemas["PredictRequest"]["examples"] = [{"rows": bundle.example}]
    schemas["RankRequest"]["examples"] = [{"candidates": bundle.example, "top_k": 10}]
    schemas["PredictRequest"]["properties"]["rows"]["items"] = {
        "type": "object",
        "description": "Each column must be here or in `context`. null is a missing value.",
        "properties": columns,
    }
    schema, request = bundle.reader.schema, ScoringRequest.of_rows(bundle.reader, bundle.example)
    cells = cell_encoder(schema).encode(request.whole_rows(), request.place)
    example = as_tensors(input_tensors(schema), cells)
    tensors = [
        {"name": one.name, "datatype": one.datatype, "shape": example[one.name].shape}
        | {"data": [cell if cell == cell else None for cell in example[one.name].ravel().tolist()]}
        for one in bundle.manifest.inputs
    ]
    schemas["InferRequest"]["examples"] = [{"inputs": tensors}]


def _describe_pages(schemas: dict[str, Any], bundle: Bundle) -> None:
    columns, context = list(bundle.items.columns), [bundle.user, *bundle.lacking({})]
    for body in (schemas["RecommendRequest"], schemas["SimilarRequest"]):
        for rule in ("filter", "max_per"):
            body["properties"][rule]["anyOf"][0]["propertyNames"] = {"enum": columns}
    example = {"context": dict.fromkeys(filter(None, context)), "top_k": 10}
    schemas["RecommendRequest"]["examples"] = [example]
    first = bundle.items.ids(bundle.items.listed.argmax(axis=0, keepdims=True))[0]
    schemas["SimilarRequest"]["examples"] = [{"item": first, "top_k": 10}]


def _json(model: str) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model)}}}}
