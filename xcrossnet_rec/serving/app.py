"""Define the server's routes."""

import hmac
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any
from uuid import uuid4

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from xcrossnet_rec import __version__
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.network import Scores
from xcrossnet_rec.bundle.recommending.rules import PageRules
from xcrossnet_rec.bundle.request import Budget, TooLarge
from xcrossnet_rec.bundle.rows import BadRows
from xcrossnet_rec.bundle.tensors import OOV
from xcrossnet_rec.serving import messages, openapi, protocol
from xcrossnet_rec.serving.limits import RequestQueue, parse_body, values_allowed
from xcrossnet_rec.serving.live import LiveBundle
from xcrossnet_rec.serving.messages import Refusal
from xcrossnet_rec.serving.metrics import ServerMetrics
from xcrossnet_rec.serving.settings import ServerSettings

BUNDLE_HEADER = "X-Bundle-Id"
_PLURALS = {"probability": "probabilities", "estimate": "estimates"}


class Service:
    """Each public method answers one route, and its docstring describes that route."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._queue = RequestQueue(settings)
        self.monitor = ServerMetrics()
        self.bundles = LiveBundle(settings.bundle, settings.threads, self.monitor)

    async def predict(self, request: Request) -> Response:
        """Return a prediction for each raw row, in order."""
        return await self._queue.answer(request, partial(self._predict, self.bundles.current))

    async def rank(self, request: Request) -> Response:
        """Return one context's candidates, best first."""
        return await self._queue.answer(request, partial(self._rank, self.bundles.current))

    async def recommend(self, request: Request) -> Response:
        """Return a page of items from the whole catalogue, for one user."""
        return await self._queue.answer(request, partial(self._recommend, self.bundles.current))

    async def similar(self, request: Request) -> Response:
        """Return a page of the items that are most like one item."""
        return await self._queue.answer(request, partial(self._similar, self.bundles.current))

    async def infer(self, request: Request) -> Response:
        """Score the graph's tensors, given as JSON or in the binary extension."""
        json_length = request.headers.get(protocol.JSON_LENGTH)
        return await self._queue.answer(
            request, partial(self._infer, self._model(request), json_length)
        )

    async def model_metadata(self, request: Request) -> messages.ModelMetadata:
        """Return the tensors, with the columns that each holds. The version is the bundle's id."""
        return protocol.describe(self._model(request).manifest, self._settings.name)

    async def model_ready(self, request: Request) -> dict[str, Any]:
        """Tell whether this model, or this version of it, is the one served."""
        self._model(request)
        return {"name": self._settings.name, "ready": True}

    async def server_metadata(self) -> messages.ServerMetadata:
        """Return the server's name, version and protocol extensions."""
        return messages.ServerMetadata(
            name="xcrossnet-rec", version=__version__, extensions=["binary_tensor_data"]
        )

    async def live(self) -> dict[str, bool]:
        """The process answers."""
        return {"live": True}

    async def ready(self) -> dict[str, bool]:
        """A worker takes connections only once its bundle has scored a row."""
        return {"ready": True}

    def metrics(self) -> Response:
        """Prometheus metrics, summed over the workers."""
        report = self.monitor.report(self.bundles.current.manifest.oov_columns)
        return Response(report, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _predict(self, bundle: Bundle, body: bytes) -> Response:
        asked = parse_body(messages.PredictRequest, body, self._max_values(bundle))
        self._limit_rows(len(asked.rows))
        budget = Budget(self._max_values(bundle))
        scores = bundle.score_rows(asked.rows, asked.context, budget)
        self._count(bundle, scores)
        each = scores.predictions.T.tolist()
        answer: dict[str, Any] = {_PLURALS[bundle.tasks[0].output]: each[0]}
        if len(each) > 1:
            answer["tasks"] = dict(zip(bundle.task_names, each, strict=True))
        return _answer(bundle, answer)

    def _rank(self, bundle: Bundle, body: bytes) -> Response:
        asked = parse_body(messages.RankRequest, body, self._max_values(bundle))
        self._limit_rows(len(asked.candidates))
        budget = Budget(self._max_values(bundle))
        found = bundle.rank(asked.context, asked.candidates, asked.top_k, asked.weights, budget)
        self._count(bundle, found.scores)
        self.monitor.unknown_items.inc(len(found.unknown))
        return _answer(bundle, {"ranked": found.ranked, "unknown": found.unknown})

    def _recommend(self, bundle: Bundle, body: bytes) -> Response:
        asked = parse_body(messages.RecommendRequest, body, self._max_values(bundle))
        rules, budget = _rules(bundle, asked), Budget(self._max_values(bundle))
        found = bundle.recommend(asked.context, rules, budget)
        for scores in found.scores:
            self._count(bundle, scores)
        return self._page(bundle, found.items, rules)

    def _similar(self, bundle: Bundle, body: bytes) -> Response:
        asked = parse_body(messages.SimilarRequest, body, self._max_values(bundle))
        rules = _rules(bundle, asked)
        return self._page(bundle, bundle.similar(asked.item, rules), rules)

    def _page(self, bundle: Bundle, items: list[dict[str, Any]], rules: PageRules) -> Response:
        self.monitor.count_page([one["source"] for one in items], rules.top_k)
        return _answer(bundle, {"request_id": uuid4().hex, "items": items})

    def _infer(self, bundle: Bundle, json_length: str | None, body: bytes) -> Response:
        request, binary = protocol.split_body(body, json_length, self._max_values(bundle))
        self._limit_rows(max((tensor.shape[0] for tensor in request.inputs), default=0))
        cells = sum(tensor.shape[0] * tensor.shape[1] for tensor in request.inputs)
        Budget(self._max_values(bundle)).spend(cells)
        try:
            scores = bundle.score_inputs(protocol.read_tensors(bundle.manifest, request, binary))
        except BadRows as error:
            raise Refusal(400, str(error)) from None
        self._count(bundle, scores)
        outputs: dict[str, Any] = {
            name: scores.predictions[:, task] for name, task in bundle.outputs.items()
        }
        outputs |= {OOV: scores.oov} if bundle.oov_columns else {}
        text, tensors = protocol.write_tensors(
            request, outputs, self._settings.name, bundle.manifest.id
        )
        if tensors is None:
            return Response(text, media_type="application/json")
        headers = {protocol.JSON_LENGTH: str(len(text))}
        return Response(text + tensors, media_type="application/octet-stream", headers=headers)

    def _count(self, bundle: Bundle, scores: Scores) -> None:
        self.monitor.rows.inc(len(scores.oov))
        totals = scores.oov[0] if len(scores.oov) == 1 else scores.oov.sum(axis=0)
        for column, cells in zip(bundle.oov_columns, totals.tolist(), strict=True):
            if cells:
                self.monitor.oov(column).inc(cells)

    def _max_values(self, bundle: Bundle) -> int:
        return values_allowed(self._settings, len(bundle.reader.known))

    def _limit_rows(self, rows: int) -> None:
        if rows > (limit := self._settings.max_rows):
            raise Refusal(413, f"A request may hold {limit:,} rows. Split it (--max-rows).")

    def _model(self, request: Request) -> Bundle:
        bundle, asked = self.bundles.current, request.path_params
        name, version = self._settings.name, bundle.manifest.id
        if not bundle.has_ranker:
            raise Refusal(404, "This server has a recommender, with no tensors. Use /recommend.")
        if asked["name"] != name or asked.get("version", version) != version:
            raise Refusal(404, f"No such model. This server has '{name}', version {version}.")
        return bundle


def _rules(bundle: Bundle, asked: messages.PageRequest) -> PageRules:
    rules = {key: value for key, value in asked if key not in ("context", "item")}
    return PageRules.read(bundle.items, **rules)


def _answer(bundle: Bundle, answer: dict[str, Any]) -> Response:
    headers = {BUNDLE_HEADER: bundle.manifest.id}
    return Response(
        to_json(answer, inf_nan_mode="null"), media_type="application/json", headers=headers
    )


def create_app(settings: ServerSettings) -> ASGIApp:
    service = Service(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.bundles.following(settings.poll_seconds):
            yield

    app = FastAPIOffline(  # FastAPI's own /docs takes its script from a CDN
        title="xcrossnet-rec",
        version=__version__,
        lifespan=lifespan,
        redoc_url=None,
        static_url=openapi.ASSETS,
    )
    _add_routes(app.router, service)
    for kind in (Refusal, BadRows, HTTPException):
        app.add_exception_handler(kind, _explain)
    app.openapi = lambda: openapi.document(  # type: ignore[method-assign]
        app, settings, service.bundles.current
    )
    return _Front(ProxyHeadersMiddleware(app), settings, service)  # type: ignore[arg-type]


def _add_routes(router: APIRouter, service: Service) -> None:
    router.post("/predict", response_model=messages.PredictResponse)(service.predict)
    router.post("/rank", response_model=messages.RankResponse)(service.rank)
    router.post("/recommend", response_model=messages.PageResponse)(service.recommend)
    router.post("/similar", response_model=messages.PageResponse)(service.similar)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        router.post(f"{model}/infer", response_model=messages.InferResponse)(service.infer)
        router.get(model, response_model_exclude_none=True)(service.model_metadata)
        router.get(f"{model}/ready")(service.model_ready)
    router.get("/v2")(service.server_metadata)
    router.get("/v2/health/live")(service.live)
    router.get("/v2/health/ready")(service.ready)
    router.get("/metrics", response_class=Response)(service.metrics)


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = 413 if isinstance(error, TooLarge) else getattr(error, "status", 422)
    headers = {"Retry-After": "1"} if status == 503 else None
    return JSONResponse({"error": str(error)}, status, headers)


class _Front:
    """Checks each request's token before anything reads its body, and times its answer.

    It calls our own scoring routes itself. They take nothing from FastAPI but their docs, and its
    routing costs as much as encoding a row.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings, service: Service) -> None:
        self._app, self._seconds = app, cache(service.monitor.seconds.labels)
        routes = service.predict, service.rank, service.recommend, service.similar
        self._direct = {("POST", f"/{route.__name__}"): route for route in routes}
        self._token = settings.token.get_secret_value().encode() if settings.token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, route = time.perf_counter(), 500, "other"  # never the client's own text

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            answer = self._app if self._admits(scope) else _UNAUTHORISED
            if answer is self._app and (call := self._direct.get((scope["method"], scope["path"]))):
                route, request = scope["path"], Request(scope, receive)
                try:
                    answer = await call(request)
                except (Refusal, BadRows) as error:
                    answer = await _explain(request, error)
            await answer(scope, receive, note_status)
        finally:
            route = getattr(scope.get("route"), "path", route)
            self._seconds(route, status).observe(time.perf_counter() - start)

    def _admits(self, scope: Scope) -> bool:
        if self._token is None or openapi.is_open(scope["path"]):
            return True
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token)


_UNAUTHORISED = JSONResponse(
    {"error": "Send the server's token in the header 'Authorization: Bearer TOKEN'."},
    401,
    {"WWW-Authenticate": "Bearer"},
)
