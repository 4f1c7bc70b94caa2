"""What a request requires of its reply, and which such requests are refused. This touches no engine."""

from thinkroute.actors.log import get_logger
from thinkroute.actors.policies.guarantees import CompiledRequirements
from thinkroute.actors.policies.stops import check_sequences
from thinkroute.schemas import InvalidOptions, InvalidRequest, Request
from thinkroute.schemas.recording import Requirements
from thinkroute.schemas.request import callable_tools

_NEEDS_IDS = "That takes a prompt without images, on an engine that is given token ids and returns them."
# Without one of these, the client would get another kind of reply than it asked for, or less privacy.
_DEMANDS = {
    "tool_choice": "This engine can't be made to call a tool. Set tool_choice to auto.",
    "structured_outputs": "This engine can't apply that kind of structured_outputs.",
    "cache_salt": "This engine can't keep its prefix caches apart. Leave cache_salt out.",
    "logprobs": f"This engine can't give logprobs. {_NEEDS_IDS}",
    "return_token_ids": f"This engine can't honour return_token_ids. {_NEEDS_IDS}",
}


def ignorable(unsupported: tuple[str, ...]) -> tuple[str, ...]:
    """The names of the fields that an engine can't honour, once each is known to be only a hint.

    Raises:
        InvalidRequest: one is a demand.
    """
    for name in unsupported:
        if name in _DEMANDS:
            raise InvalidRequest(_DEMANDS[name], param=name)
    return unsupported


def requirements_of(request: Request, *, all_strict: bool = False) -> CompiledRequirements:
    """Read and check what the request asks for. Blocks.

    With `all_strict`, a tool that the client didn't mark is strict too, if its schema can be enforced.

    Raises:
        InvalidRequest: it can't be honoured.
    """
    if len(request.messages) < 1 + request.prefill:
        raise InvalidRequest("The request has no message to reply to.", param="messages")
    if request.sampling.max_tokens is not None and request.sampling.max_tokens < 1:
        raise InvalidRequest("max_tokens must be at least 1.", param="max_tokens")
    try:
        check_sequences(request.stop)
    except InvalidOptions as error:
        raise InvalidRequest(str(error), param="stop") from None

    required = request.tool_choice == "required"
    tools = callable_tools(request)
    if required and not tools:
        lack = "it names no declared tool" if request.tools else "there are no tools"
        raise InvalidRequest(f"tool_choice requires a call, but {lack}.", param="tool_choice")
    if request.output_grammar and (required or request.output_schema is not None):
        other = "a required call" if required else "an output schema"
        raise InvalidRequest(f"structured_outputs can't apply beside {other}.", param="structured_outputs")
    strict = {tool.name: tool.parameters for tool in tools if tool.strict}
    schema = None if required else request.output_schema
    is_open_ended = request.tool_choice == "auto" and not request.only_listed_tools
    allowed = None if is_open_ended else tuple(tool.name for tool in tools)
    others = {tool.name: tool.parameters for tool in tools if all_strict and not tool.strict}
    compiled = CompiledRequirements(
        Requirements(
            allowed_tools=allowed, call_required=required, strict_tools=strict, output_schema=schema
        ),
        strict_if_able=others,
    )
    if passed_over := [name[:64] for name in others if name not in compiled.tools]:
        get_logger(key=request.caller).warning("schemas not enforced", tools=passed_over[:32])
    return compiled
