"""Every exception that thinkroute raises. No message quotes a prompt or an output."""

from typing import Literal, TypeAlias

Accuracy: TypeAlias = Literal["exact", "lower_bound", "estimate"]
"""How a count of tokens stands to the truth."""

_REMARKS: dict[Accuracy, str] = {
    "exact": "",
    "lower_bound": " (a lower bound: it has at least that many)",
    "estimate": " (an estimate)",
}


class ThinkrouteError(Exception):
    """The base of them all."""


class UnknownDialect(ThinkrouteError, LookupError):
    """No dialect has this name, or fits this template."""


class InvalidDialect(ThinkrouteError, ValueError):
    """A `Dialect` value can't be compiled."""


class InvalidOptions(ThinkrouteError, ValueError):
    """An option, limit or finish reason isn't one of its choices."""


class InvalidTools(ThinkrouteError, ValueError):
    """A tool definition can't be read."""


class InvalidItem(ThinkrouteError, ValueError):
    """What was fed or sent is neither text nor token ids."""


class MissingTokenizer(ThinkrouteError):
    """Token ids came, and there is no tokenizer to decode them."""


class ModelNotLoaded(ThinkrouteError):
    """A model, tokenizer or chat template can't be loaded."""


class MissingExtra(ThinkrouteError, ImportError):
    """A feature needs one of the package's extras."""


class InvalidRecording(ThinkrouteError, ValueError):
    """A recorded stream can't be read."""


class ChannelFull(ThinkrouteError):
    """`send_nowait` found no room."""


class StreamClosed(ThinkrouteError):
    """The stream, or its parser, has ended and takes no more input."""


class StreamNotFound(ThinkrouteError, LookupError):
    """No stream has this id, or it has been evicted."""


class WatcherBehind(ThinkrouteError):
    """A watcher fell too far behind, and has missed events."""


class StreamExists(ThinkrouteError):
    """A stream has this id already."""


class RouterClosed(ThinkrouteError):
    """The router isn't running."""


class TooManyStreams(ThinkrouteError):
    """The router is at `max_streams`."""


class StoreError(ThinkrouteError):
    """The store can't be reached, or holds a format that this version can't read."""


class EngineError(ThinkrouteError):
    """An engine refused, stalled or died. The message is safe to show a client."""

    cause: str | None = None
    """The `Finished.cause` of a stream that this ends."""


class EngineLost(EngineError):
    """The engine can't be reached, or died in mid-reply. Another engine could take over the job."""


class EngineBusy(EngineError):
    """The engine has no room for the request now. A retry may succeed."""

    cause = "busy"


class EngineUnavailable(EngineBusy):
    """The engine is still loading its model. A retry may succeed."""

    cause = "unavailable"


class InvalidRequest(ThinkrouteError, ValueError):
    """A request can't be read or honoured. `param` names the field, where one is at fault."""

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ModelNotFound(InvalidRequest):
    """A request names a model or an adapter that isn't served."""


class RequestTooLarge(InvalidRequest):
    """A request is past one of the limits on its size."""


class PromptTooLong(InvalidRequest):
    """The prompt leaves no room in the model's context.

    `tokens` is its length, with that `accuracy`, or `None` if that isn't known. `advice` says what to do.
    """

    def __init__(
        self, tokens: int | None, maximum: int, accuracy: Accuracy = "exact", advice: str = ""
    ) -> None:
        count = "" if tokens is None else f"{tokens} tokens > {maximum} maximum{_REMARKS[accuracy]}"
        # Claude Code compacts its history only on exactly this wording.
        super().__init__(f"prompt is too long: {'. '.join(filter(None, (count, advice)))}")
        self.advice = advice
        self.tokens = tokens
        self.maximum = maximum
        self.accuracy = accuracy

    def __reduce__(self) -> tuple[object, ...]:
        # By default, pickle would call the class with the message alone.
        return type(self), (self.tokens, self.maximum, self.accuracy, self.advice), self.__dict__
