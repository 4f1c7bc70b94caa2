"""What becomes of a request's images when the model can't see them."""

from operator import attrgetter

from msgspec.structs import replace

from thinkroute.schemas import InvalidRequest, Message, Request

NOTE = "[image left out: this model reads only text]"


def has_new_images(request: Request) -> bool:
    """Whether the user has just sent an image, and so can still take it back."""
    for message in reversed(request.messages[:-1] if request.prefill else request.messages):
        if message.role in ("user", "assistant"):
            return message.role == "user" and bool(message.images)
    return False


def refuse_new_images(request: Request) -> None:
    """Raise `InvalidRequest` for a new image.

    A client sends its whole history every turn, so refusing an image that the assistant has answered, or
    that a tool returned, would end the conversation for good.
    """
    if has_new_images(request):
        raise InvalidRequest(
            "The newest user message has an image, and this model reads only text. Leave the image out.",
            param="messages",
        )


def without_images(request: Request) -> Request:
    """The same request, with a note in place of each image."""
    if not any(map(attrgetter("images"), request.messages)):
        return request
    return replace(request, messages=tuple(map(_noted, request.messages)))


def _noted(message: Message) -> Message:
    if not message.images:
        return message
    text = message.content
    places = sorted(len(text) if image.at is None else image.at for image in message.images)
    parts = []
    for start, end in zip([0, *places], [*places, len(text)], strict=True):
        parts += [text[start:end].strip("\n"), NOTE]
    return replace(message, content="\n".join(filter(None, parts[:-1])), images=())
