"""What a probe found. This is data only."""

from typing import Literal, TypeAlias

from msgspec import Struct

ProbeStatus: TypeAlias = Literal["pass", "warn", "fail", "n/a", "not run"]
"""`warn` is a pass that needed help, such as a repair. `not run` follows a fault that no probe gets past."""
Blame: TypeAlias = Literal["setup", "model"]
"""`setup` is all that an operator controls: our flags, the engine's, and the network between them."""


class Finding(Struct, frozen=True):
    status: ProbeStatus
    detail: str
    """What happened. It may quote the model or the upstream."""
    blame: Blame | None = None
    advice: str | None = None


class ProbeResult(Struct, frozen=True, kw_only=True):
    """A row of the table, and of `--json`."""

    model: str
    probe: str
    status: ProbeStatus
    blame: Blame | None = None
    detail: str = ""
    advice: str | None = None
    recording: str | None = None
    """The path of the probe's last recording. `None` if it sent no request."""
    seconds: float = 0.0


class ProbeEnded(Exception):
    """Ends a probe early. With `is_fatal`, every later probe would fail alike."""

    def __init__(self, finding: Finding, *, is_fatal: bool = False) -> None:
        self.finding, self.is_fatal = finding, is_fatal


def setup_fault(detail: str, advice: str, *, is_fatal: bool = False) -> ProbeEnded:
    return ProbeEnded(Finding("fail", detail, "setup", advice), is_fatal=is_fatal)


def model_fault(detail: str, advice: str) -> ProbeEnded:
    return ProbeEnded(Finding("fail", detail, "model", advice))


def not_applicable(detail: str, advice: str | None = None) -> ProbeEnded:
    return ProbeEnded(Finding("n/a", detail, advice=advice))
