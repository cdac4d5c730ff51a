"""What the server is sent and answers. The OpenAPI document is made from these."""

import codecs
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from pydantic_core import from_json

from xcrossnet_rec.bundle.query import Budget
from xcrossnet_rec.errors import UserError


class Refusal(UserError):
    """A request that is answered with a 4xx, or with 503."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Message(BaseModel):
    model_config = ConfigDict(strict=True)


class Problem(Message):
    error: str


class PredictRequest(Message):
    model_config = ConfigDict(extra="forbid")

    rows: list[Any] = Field(description="One object a row, from column name to raw value.")
    context: dict[str, Any] | None = Field(None, description="Columns that all rows share.")


class PredictResponse(Message):
    probabilities: list[float] | None = Field(None, description="The main task's, if binary.")
    estimates: list[float] | None = Field(None, description="The main task's, if a number.")
    tasks: dict[str, list[float]] | None = Field(None, description="Each one's, if several.")


class RankRequest(Message):
    model_config = ConfigDict(extra="forbid")

    context: dict[str, Any] | None = Field(None, description="Columns that all candidates share.")
    candidates: list[Any] = Field(description="Item ids, or objects of raw columns.")
    top_k: NonNegativeInt | None = Field(None, description="How many to give. Unset: all.")
    weights: dict[str, Any] | None = Field(None, description="By task. Unset: the main task.")


class Ranked(Message):
    index: int = Field(description="Its position among the candidates, from 0.")
    score: float
    tasks: dict[str, float]
    unknown: bool = False


class RankResponse(Message):
    ranked: list[Ranked]
    unknown: list[int] = Field(description="The positions of all unknown ids.")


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


M = TypeVar("M", bound=Message)


def parse(kind: type[M], body: bytes, max_values: int) -> M:
    if len(body) > max_values:  # parsed, the three bytes of `[],` take twenty times as many
        Budget(max_values).spend(sum(map(body.count, b",[{")))
    try:
        values = from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise Refusal(400, f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(values, dict):
        keys = " and ".join(key for key, field in kind.model_fields.items() if field.is_required())
        raise Refusal(400, f"The body must be a JSON object that holds '{keys}'.")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"]))
        raise Refusal(400, f"{place:.100}: {fault['msg']}.") from None
