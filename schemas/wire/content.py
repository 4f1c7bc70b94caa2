"""The blocks that a message or a tool's result may hold, in any of the three APIs."""

from typing import Any

from msgspec import Struct


class Text(Struct):
    text: str


class Refusal(Struct):
    refusal: str


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class ImageSource(Struct):
    media_type: str = "image/png"
    data: str = ""
    url: str = ""


class ImageBlock(Struct):
    """Messages gives a `source`, Responses a string as `image_url`, and Chat Completions an object there."""

    source: ImageSource | None = None
    image_url: str | ImageUrl | None = None
    detail: str | None = None


class ToolUse(Struct):
    name: str
    id: str | None = None
    input: Any = None


class ToolResult(Struct):
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None


class DocumentSource(Struct):
    type: str
    data: str = ""
    content: Any = None


class Document(Struct):
    source: DocumentSource
    title: str | None = None
    context: str | None = None


class SearchResult(Struct):
    source: str
    title: str
    content: Any
