"""What a chat template can be given. This is data only: `probing.py` finds it out."""

from typing import Literal

from msgspec import Struct


class Capabilities(Struct, frozen=True, kw_only=True):
    """The defaults are those of a template that follows transformers' conventions, and takes everything."""

    # How it wants its variables spelled. `spelling.py` obeys these.

    parts: bool = False
    """Content is a list of typed parts, not a string."""
    empty_tools: bool = False
    """With no tools, the variable `tools` must be an empty list, not `None`."""
    tools: Literal["wrapped", "flat", "functions", "none"] = "wrapped"
    """A tool's definition is under the key `function`, or stands alone, or is JSON text in the variable
    `functions`. With `none`, the template fails on any tool."""
    lists_tools: bool = True
    """It shows the model the tools' definitions."""
    tools_need_system: bool = False
    """The tools are listed only as a part of a system message."""
    flat_calls: bool = False
    """A call's name and arguments aren't under the key `function`."""
    named_ids: bool = False
    """It writes a call's id in place of its name, so the id must hold the name."""
    text_arguments: bool = False
    """A call's arguments are JSON text, not an object."""
    null_content: bool = False
    """It writes calls only if their message's content is `None`."""
    reasoning: Literal["field", "part", "blocks"] = "field"
    """Reasoning is a field of the message, a part of its content, or one of the content's `blocks`."""
    verbatim_results: bool = False
    """A tool's result is given as `Verbatim`, since the template would quote what its model reads raw."""

    # Which conversations it renders without loss. What it has no place for must go into a message's text.

    system: bool = True
    """The first message may be a system message."""
    late_system: bool = True
    """A system message may follow the first message."""
    repeats: bool = True
    """Two user messages, or two assistant messages, may follow each other."""
    assistant_first: bool = True
    """The assistant may speak before any user has."""
    needs_user: bool = False
    """There must be a user message somewhere, which a compacted history may lack."""
    calls: bool = True
    """It writes earlier calls."""
    calls_need_tools: bool = False
    """Earlier calls and their results are written only if the request has tools."""
    results: bool = True
    """There is a `tool` role."""
    parallel: bool = True
    """One message may hold several calls."""
    past_reasoning: Literal["native", "inline", "dropped"] = "native"
    """Earlier reasoning is kept if it is given as `reasoning` says, or only inside the content, or never."""
    preamble: Literal["together", "apart", "result"] = "together"
    """Where the text before a call goes: in the call's message, in one of its own, or after the result."""
    user_after_result: bool = True
    """A user message may directly follow a tool's result."""
