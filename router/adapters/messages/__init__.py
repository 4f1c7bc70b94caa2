"""Anthropic Messages: the adapter that joins this folder's reader and writer, and the API's errors."""

from collections.abc import Sequence

from thinkroute.router.adapters.adapter import Adapter
from thinkroute.router.adapters.exchange import Exchange, Reply, Style
from thinkroute.router.adapters.fields import refusing
from thinkroute.router.adapters.messages.reader import read_request
from thinkroute.router.adapters.messages.writer import MessagesWriter, error_type
from thinkroute.router.adapters.sse import dumps
from thinkroute.router.adapters.writer import Writer
from thinkroute.schemas.wire import messages as wire


class MessagesAdapter(Adapter):
    id_prefix = "msg_"

    def read(self, body: bytes, *, counting: bool = False) -> Exchange:
        with refusing():
            return read_request(body, counting=counting)

    def writer(
        self,
        style: Style,
        *,
        id: str,
        created: int = 0,
        input_tokens: int = 0,
        prompt_ids: Sequence[int] = (),
    ) -> Writer:
        return MessagesWriter(style, id, created, input_tokens, prompt_ids)

    def refusal(self, status: int, message: str, *, param: str | None = None) -> Reply:
        return Reply(status, dumps({"type": "error", "error": wire.Error(error_type(status), message)}))


MESSAGES = MessagesAdapter()
"""The adapter for Anthropic's `/v1/messages`."""
