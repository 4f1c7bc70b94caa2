"""OpenAI Chat Completions: the adapter that joins this folder's reader and writer."""

from thinkroute.router.adapters.chat.reader import read_request
from thinkroute.router.adapters.chat.writer import ChatWriter
from thinkroute.router.adapters.exchange import Exchange, Style
from thinkroute.router.adapters.fields import refusing
from thinkroute.router.adapters.openai import OpenAIAdapter
from thinkroute.router.adapters.writer import Writer


class ChatAdapter(OpenAIAdapter):
    id_prefix = "chatcmpl-"

    def read(self, body: bytes, *, counting: bool = False) -> Exchange:
        with refusing():
            return read_request(body)

    def writer(self, style: Style, *, id: str, created: int = 0, input_tokens: int = 0) -> Writer:
        return ChatWriter(style, id, created, input_tokens)


CHAT = ChatAdapter()
