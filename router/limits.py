"""The router's default limits. Sizes are in bytes, and times in seconds."""

from thinkroute.schemas import InvalidOptions

MAX_STREAMS = 50_000
MAX_STREAM_BYTES = 16 * 2**20
CHANNEL_SIZE = 256
IDLE_TIMEOUT = 600.0
SOURCE_GRACE = 5.0
RETENTION = 300.0
MAX_RETAINED_STREAMS = 10_000
MAX_RETAINED_BYTES = 256 * 2**20


def check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count >= least):
            raise InvalidOptions(f"{name} must be a whole number of at least {least}, not {count!r}.")


def check_times(*, zero: bool, **times: float | None) -> None:
    for name, time in times.items():
        if time is not None and not (isinstance(time, int | float) and (time > 0 or (zero and time == 0))):
            kind = "zero or more" if zero else "more than zero"
            raise InvalidOptions(f"{name} must be {kind} seconds, not {time!r}.")
