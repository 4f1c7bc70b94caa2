"""Runs the probes on one model, in order, until one finds a fault that no other could get past."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from time import monotonic

from msgspec.structs import asdict, replace
from structlog.testing import capture_logs

from thinkroute.router.check.bench import Bench, CheckSettings
from thinkroute.router.check.faults import logged_warnings, refusal_fault, stated_fault, unreachable_fault
from thinkroute.router.check.probes import PROBES
from thinkroute.router.check.results import Finding, ProbeEnded, ProbeResult
from thinkroute.router.check.upstream import compare_tokenizers
from thinkroute.router.router import Router
from thinkroute.router.server.catalog import ServedModel
from thinkroute.router.server.config import ModelConfig
from thinkroute.schemas import ModelNotLoaded, ThinkrouteError


async def run_probes(
    served: ServedModel,
    config: ModelConfig,
    settings: CheckSettings,
    on_start: Callable[[Bench], object],
    on_result: Callable[[ProbeResult], object],
) -> None:
    """Call `on_start` before each probe that runs, and `on_result` for every probe."""
    async with AsyncExitStack() as stack:
        bench = Bench(served, config, await stack.enter_async_context(Router()), settings)
        is_stopped = False
        for name in PROBES:
            if is_stopped:
                on_result(ProbeResult(model=served.label, probe=name, status="not run"))
                continue
            bench.begin(name)
            on_start(bench)
            began = monotonic()
            with capture_logs() as lines:
                finding, is_stopped = await _run(bench, stack)
            on_result(
                ProbeResult(
                    model=served.label,
                    probe=name,
                    recording=str(bench.recording) if bench.recording else None,
                    seconds=round(monotonic() - began, 2),
                    **asdict(_with_warnings(finding, [*logged_warnings(lines), *bench.warnings])),
                )
            )


async def _run(bench: Bench, stack: AsyncExitStack) -> tuple[Finding, bool]:
    """What the bench's probe finds, and whether that stops the others. The first one enters the model."""
    is_first = bench.probe == next(iter(PROBES))
    try:
        if is_first and not await _enter(bench, stack):
            return Finding("pass", "It is up."), False
        return Finding("pass", await PROBES[bench.probe](bench)), False
    except ThinkrouteError as error:
        ended = refusal_fault(bench, error)
    except ProbeEnded as error:
        ended = error
    # An engine that can't run the simplest job runs no other. One replica of several may be down, though.
    ran = any(reply.finished.reason != "error" for reply in bench.replies.get(bench.probe, ()))
    return ended.finding, ended.is_fatal or (is_first and not ran)


async def _enter(bench: Bench, stack: AsyncExitStack) -> bool:
    """Enter the model. Returns `False` if its tokenizer isn't the engine's, which has a probe of its own."""
    try:
        await stack.enter_async_context(bench.model)
    except ModelNotLoaded as error:
        states = bench.model.engine.upstream_states()
        if states and not any(states.values()):
            raise unreachable_fault(bench, "The upstream engine can't be reached.") from None
        if bench.has_tokenizer and (await compare_tokenizers(bench))[0] == str(error):
            return False
        raise stated_fault(str(error)) from None
    return True


def _with_warnings(finding: Finding, warnings: list[Finding]) -> Finding:
    """A pass that needed help is a warning. Any other finding keeps its status, and tells of the help too."""
    if not warnings:
        return finding
    details = list(dict.fromkeys(warning.detail for warning in warnings))
    if finding.status != "pass":
        return replace(finding, detail=" ".join([finding.detail, *details]))
    # The set-up's fault comes first, since it may be the cause of the model's.
    first = min(warnings, key=lambda warning: warning.blame != "setup")
    return replace(first, detail=" ".join(details))
