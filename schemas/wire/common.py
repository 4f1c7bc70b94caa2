"""The value types and small bodies that the three APIs spell alike."""

from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct, UnsetType

Json: TypeAlias = dict[str, Any]
Content: TypeAlias = str | list[Json]

Name: TypeAlias = Annotated[str, Meta(min_length=1)]
# A reply may repeat it with every token.
ModelName: TypeAlias = Annotated[str, Meta(max_length=1024)]
# Engines and stores hold integers in 64 bits.
Int64: TypeAlias = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive: TypeAlias = Annotated[int, Meta(ge=1, le=2**63 - 1)]
TopK: TypeAlias = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Temperature: TypeAlias = Annotated[float, Meta(ge=0, le=2)]
Probability: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Penalty: TypeAlias = Annotated[float, Meta(ge=-2, le=2)]
AlternativeCount: TypeAlias = Annotated[int, Meta(ge=0, le=20)]


class Typed(Struct):
    type: str


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


Estimated: TypeAlias = bool | UnsetType
"""Our addition to a reply's usage. It is there only where the counts are estimates."""


Integers: TypeAlias = list[int] | UnsetType
"""Token ids, or their mask. They are there only where the request has `return_token_ids`."""


class Alternative(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative, gc=False):
    top_logprobs: list[Alternative]


class OpenAIError(Struct, kw_only=True):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class InputTokens(Struct, kw_only=True, omit_defaults=True):
    object: str | None = None
    input_tokens: int
    estimated: bool = False
    lower_bound: bool = False


class ModelEntry(Struct, kw_only=True):
    """An entry of `/v1/models`, with the fields of both SDKs."""

    id: str
    object: str = "model"
    created: int
    owned_by: str = "thinkroute"
    type: str = "model"
    display_name: str
    created_at: str
    lifecycle: str = "active"


class Page(Struct, kw_only=True):
    object: str = "list"
    data: list[Any]
    first_id: str | None
    last_id: str | None
    has_more: bool = False
