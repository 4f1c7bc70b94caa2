"""The router's default limits, and the checks of its arguments. Sizes are in bytes, and times in seconds."""

from collections.abc import Mapping

from thinkroute.schemas import InvalidOptions

MAX_STREAMS = 50_000
MAX_STREAM_BYTES = 16 * 2**20
CHANNEL_SIZE = 256
IDLE_TIMEOUT = 600.0
SOURCE_GRACE = 5.0
RETENTION = 300.0
MAX_RETAINED_STREAMS = 10_000
MAX_RETAINED_BYTES = 256 * 2**20
MAX_WATCH_BYTES = 256 * 2**20
MAX_LABELS = 32
MAX_LABEL_NAME = 128
MAX_LABEL_VALUE = 1024


def check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count >= least):
            raise InvalidOptions(f"{name} must be a whole number of at least {least}, not {count!r}.")


def check_times(*, zero: bool, **times: float | None) -> None:
    for name, time in times.items():
        if time is not None and not (isinstance(time, int | float) and (time > 0 or (zero and time == 0))):
            kind = "zero or more" if zero else "more than zero"
            raise InvalidOptions(f"{name} must be {kind} seconds, not {time!r}.")


def checked_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    """A copy of the labels, so that the caller may go on changing its own."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping) or len(labels) > MAX_LABELS:
        raise InvalidOptions(f"labels must be a mapping of at most {MAX_LABELS} names to values.")
    for name, value in labels.items():
        if not (isinstance(name, str) and 0 < len(name) <= MAX_LABEL_NAME):
            raise InvalidOptions(f"A label's name must be a str of 1 to {MAX_LABEL_NAME} characters.")
        if not (isinstance(value, str) and len(value) <= MAX_LABEL_VALUE):
            raise InvalidOptions(f"The label {name!r} must be a str of at most {MAX_LABEL_VALUE} characters.")
    return dict(labels)
