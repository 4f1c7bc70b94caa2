"""The content of a message or a tool's result, in both OpenAI APIs."""

from thinkroute.router.adapters.reading import each, left_out, not_text, typed
from thinkroute.schemas.wire.common import Content, RefusalPart, TextPart


def text_of(content: Content, path: str, *, from_tool: bool = False) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for kind, part, at in each(content, path):
        if kind in ("text", "input_text", "output_text"):
            texts.append(typed(part, TextPart, at).text)
        elif kind == "refusal":
            texts.append(typed(part, RefusalPart, at).refusal)
        elif from_tool:
            texts.append(left_out(kind))
        else:
            raise not_text(at, kind)
    return "\n".join(texts)
