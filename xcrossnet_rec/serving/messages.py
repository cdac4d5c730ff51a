"""Define the server's requests and answers, from which the OpenAPI document is made."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.network import Scores
from xcrossnet_rec.bundle.recommending.retriever import ItemSource
from xcrossnet_rec.bundle.recommending.rules import MAX_EXCLUDED, MAX_TOP_K
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.serving.split import Assignment

_EXPLORE = "The share of the slots that goes by lot, mostly to items with few impressions."
_PROPENSITY = "With `explore`, the chance that it had of this slot."


class Refusal(UserError):
    """A request that is answered with a 4xx, or with 503."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Answered(NamedTuple):
    """A request and what it was given."""

    route: str
    bundle: Bundle
    asked: Any
    """The request's message."""
    scores: list[Scores]
    """The ranker's, of all that it was given."""
    items: list[dict[str, Any]]
    """The page or the ranked candidates, best first."""
    request_id: str | None = None
    assigned: Assignment = Assignment()
    """The side of a split that answered."""


class Message(BaseModel):
    model_config = ConfigDict(strict=True)


class Problem(Message):
    error: str


class ScoredResponse(Message):
    degraded: bool = Field(False, description="Given if the answer lacks acknowledged events.")


class PredictRequest(Message):
    model_config = ConfigDict(extra="forbid")

    rows: list[Any] = Field(description="One object a row, from column name to raw value.")
    context: dict[str, Any] | None = Field(None, description="Columns that all rows share.")


class PredictResponse(ScoredResponse):
    probabilities: list[float] | None = Field(None, description="The main task's, if binary.")
    estimates: list[float] | None = Field(None, description="The main task's, if a number.")
    tasks: dict[str, list[float]] | None = Field(None, description="Each one's, if several.")


class RankRequest(Message):
    model_config = ConfigDict(extra="forbid")

    context: dict[str, Any] | None = Field(None, description="Columns that all candidates share.")
    candidates: list[Any] = Field(description="Item ids, or objects of raw columns.")
    top_k: NonNegativeInt | None = Field(None, description="How many to give. Unset: all.")
    weights: dict[str, Any] | None = Field(None, description="By task. Unset: the main task.")
    explore: float = Field(0, ge=0, le=1, description=_EXPLORE)


class RankedCandidate(Message):
    index: int = Field(description="Its position among the candidates, from 0.")
    item: Any = Field(None, description="Its id, as it was given.")
    score: float
    tasks: dict[str, float]
    unknown: bool = False
    source: Literal["explore"] | None = None
    propensity: float | None = Field(None, description=_PROPENSITY)


class RankResponse(ScoredResponse):
    request_id: str | None = Field(None, description="If the server keeps a request log.")
    ranked: list[RankedCandidate]
    unknown: list[int] = Field(description="The positions of all unknown ids.")


class PageRequest(Message):
    model_config = ConfigDict(extra="forbid")

    top_k: int = Field(10, ge=0, le=MAX_TOP_K, description="How many items to give.")
    filter: dict[str, Any] | None = Field(
        None,
        description="By catalogue column: a value, a list of values, or an object of the tests "
        "`in`, `not`, `gte`, `gt`, `lte` and `lt`. An item must pass all.",
    )
    exclude: list[Any] | None = Field(
        None, description="Ids to leave out.", json_schema_extra={"maxItems": MAX_EXCLUDED}
    )
    max_per: dict[str, int] | None = Field(
        None, description="By catalogue column, the most items that may share a value."
    )


class RecommendRequest(PageRequest):
    context: dict[str, Any] | None = Field(
        None, description="The user's id or history, and any columns that the ranker reads."
    )
    drop_seen: bool | None = Field(None, description="Unset: as the model was trained.")
    weights: dict[str, Any] | None = Field(None, description="By the ranker's task.")
    retriever_weight: float = Field(
        1, ge=0, le=100, description="Its say, beside a ranker's, in which items get a place."
    )
    explore: float = Field(0, ge=0, le=1, description=_EXPLORE)


class SimilarRequest(PageRequest):
    item: Any = Field(description="An item's id.")


class RecommendedItem(Message):
    item: int | str
    score: float
    source: ItemSource = Field(description="What found it.")
    propensity: float | None = Field(None, description=_PROPENSITY)


class PageResponse(ScoredResponse):
    request_id: str
    items: list[RecommendedItem] = Field(description="Best first.")


class EventsRequest(Message):
    model_config = ConfigDict(extra="forbid")

    events: list[Any] = Field(description="One object an event, as a row of the training log.")


class ItemsRequest(Message):
    model_config = ConfigDict(extra="forbid")

    items: list[Any] = Field(
        description="One object an item: its id, the columns that change, and maybe `withdrawn`."
    )


class ItemsResponse(Message):
    accepted: int = Field(description="The size of the batch.")


class EventsResponse(ItemsResponse):
    stored: int = Field(description="New events, and corrections of earlier ones.")
    repeats: int = Field(description="Those that had been posted already.")
    forgotten: int = Field(description="Those of a forgotten id, which were dropped.")
    too_old: int = Field(description="Stored ones that the bundle is taken to hold already.")


class TensorParameters(Message):
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None


class RequestParameters(Message):
    binary_data_output: bool = False


class TensorMetadata(Message):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any] | None = None


class InputTensor(Message):
    name: str
    datatype: str
    shape: list[NonNegativeInt] = Field(min_length=2, max_length=2)
    data: list[Any] | None = None
    parameters: TensorParameters | None = None


class WantedOutput(Message):
    name: str
    parameters: TensorParameters | None = None


class InferRequest(Message):
    id: str | None = None
    inputs: list[InputTensor] = Field(fail_fast=True)
    outputs: list[WantedOutput] | None = Field(None, fail_fast=True)
    parameters: RequestParameters | None = None


class OutputTensor(TensorMetadata):
    data: list[float] | None = None


class InferResponse(Message):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[OutputTensor]


class ModelMetadata(Message):
    name: str
    versions: list[str]
    platform: Literal["onnxruntime_onnx"] = "onnxruntime_onnx"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ServerMetadata(Message):
    name: str
    version: str
    extensions: list[str]
