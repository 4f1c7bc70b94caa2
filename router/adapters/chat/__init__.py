"""OpenAI Chat Completions: the adapter that joins this folder's reader and writer."""

from collections.abc import Iterable, Sequence

from thinkroute.router.adapters.chat.completion import Completion
from thinkroute.router.adapters.chat.reader import read_request
from thinkroute.router.adapters.chat.writer import ChatWriter
from thinkroute.router.adapters.exchange import Exchange, Reply, Style
from thinkroute.router.adapters.fields import refusing
from thinkroute.router.adapters.openai import OpenAIAdapter
from thinkroute.router.adapters.writer import Writer
from thinkroute.schemas import Event


class ChatAdapter(OpenAIAdapter):
    id_prefix = "chatcmpl-"

    def read(self, body: bytes, *, counting: bool = False) -> Exchange:
        with refusing():
            return read_request(body)

    def writer(
        self,
        style: Style,
        *,
        id: str,
        created: int = 0,
        input_tokens: int = 0,
        prompt_ids: Sequence[int] = (),
    ) -> Writer:
        return ChatWriter(Completion(style, id, created, prompt_ids, choices=1), 0, input_tokens)

    def writers(
        self,
        style: Style,
        *,
        id: str,
        created: int = 0,
        input_tokens: int = 0,
        prompt_ids: Sequence[int] = (),
    ) -> Sequence[Writer]:
        completion = Completion(style, id, created, prompt_ids, style.choices)
        return [ChatWriter(completion, index, input_tokens) for index in range(style.choices)]

    def whole(self, writers: Sequence[Writer], streams: Sequence[Iterable[Event]]) -> Reply:
        first = writers[0]
        assert isinstance(first, ChatWriter)
        return first.completion.whole(writers, streams)


CHAT = ChatAdapter()
"""The adapter for OpenAI's `/v1/chat/completions`."""
