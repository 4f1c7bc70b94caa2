"""`Adapter`, the interface that a server uses for each of the three APIs.

It also holds the HTTP status of each of our errors, which is the same in all three.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from thinkroute.router.adapters.exchange import Exchange, Reply, Style
from thinkroute.router.adapters.sse import dumps
from thinkroute.router.adapters.writer import Writer
from thinkroute.schemas import (
    EngineBusy,
    EngineError,
    EngineUnavailable,
    Event,
    InvalidRequest,
    InvalidTools,
    ModelNotFound,
    RequestTooLarge,
    RouterClosed,
    StoreError,
    StreamExists,
    StreamNotFound,
    ThinkrouteError,
    TooManyStreams,
)
from thinkroute.schemas.wire.common import InputTokens

# The first class that fits wins, so a subclass stands before its base.
_STATUSES = {
    RequestTooLarge: 413,
    ModelNotFound: 404,
    InvalidRequest: 400,
    InvalidTools: 400,
    StreamNotFound: 404,
    StreamExists: 409,
    TooManyStreams: 429,
    EngineUnavailable: 503,
    EngineBusy: 429,
    EngineError: 502,
    RouterClosed: 503,
    StoreError: 503,
}


class Adapter(ABC):
    """One API. It does no I/O, and reads neither a clock nor a source of randomness."""

    id_prefix: ClassVar[str]
    """How this API's reply ids begin."""
    count_object: str | None = None
    """The `object` of a token count, if the API has one."""

    @abstractmethod
    def read(self, body: bytes, *, counting: bool = False) -> Exchange:
        """Read a request's body. `counting` is for the routes that only count its tokens.

        Raises:
            InvalidRequest: it can't be read, or asks for what can't be honoured.
        """

    @abstractmethod
    def writer(
        self,
        style: Style,
        *,
        id: str,
        created: int = 0,
        input_tokens: int = 0,
        prompt_ids: Sequence[int] = (),
    ) -> Writer:
        """A writer for one reply. `id` must be unique; `created` is in Unix seconds.

        `prompt_ids` is sent if the request has `return_token_ids`.
        """

    def writers(
        self,
        style: Style,
        *,
        id: str,
        created: int = 0,
        input_tokens: int = 0,
        prompt_ids: Sequence[int] = (),
    ) -> Sequence[Writer]:
        """A writer for each choice that the request asks for. Feed each the events of a stream of its own."""
        return [self.writer(style, id=id, created=created, input_tokens=input_tokens, prompt_ids=prompt_ids)]

    def whole(self, writers: Sequence[Writer], streams: Sequence[Iterable[Event]]) -> Reply:
        """`Writer.whole` for new `writers`, given the events of each."""
        return writers[0].whole(streams[0])

    @abstractmethod
    def refusal(self, status: int, message: str, *, param: str | None = None) -> Reply:
        """This API's error body for an HTTP status."""

    def error(self, error: Exception) -> Reply:
        """This API's status and body for an exception. Only our own messages are shown."""
        if not isinstance(error, ThinkrouteError):
            return self.refusal(500, "The server failed on this request.")
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        return self.refusal(status, str(error), param=getattr(error, "param", None))

    def count(self, input_tokens: int, *, estimated: bool = False, lower_bound: bool = False) -> bytes:
        """The body that answers a request to count tokens. A count that isn't exact says so."""
        return dumps(
            InputTokens(
                object=self.count_object,
                input_tokens=int(input_tokens),
                estimated=estimated,
                lower_bound=lower_bound,
            )
        )
