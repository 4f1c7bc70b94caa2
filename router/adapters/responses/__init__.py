"""OpenAI Responses: the adapter that joins this folder's reader and writer.

The API keeps state between requests, and an adapter does no I/O. So the adapter says which stored responses
a body needs, and its host fetches them and passes them to `read`.
"""

from collections.abc import Mapping, Sequence

from thinkroute.router.adapters.exchange import Exchange, Style
from thinkroute.router.adapters.fields import refusing
from thinkroute.router.adapters.openai import OpenAIAdapter
from thinkroute.router.adapters.responses import stored
from thinkroute.router.adapters.responses.reader import read_request
from thinkroute.router.adapters.responses.writer import ResponsesWriter
from thinkroute.router.adapters.sse import dumps
from thinkroute.schemas.wire.common import Json


class ResponsesAdapter(OpenAIAdapter):
    id_prefix = "resp_"
    count_object = "response.input_tokens"

    def previous_id(self, body: bytes) -> str | None:
        """The response that a body continues. A bad body gives `None`, and `read` says why."""
        return stored.previous_id(body)

    def referenced_ids(self, body: bytes) -> list[str]:
        """The responses whose items a body names only by their ids, newest first."""
        return stored.referenced_ids(body)

    def referenced_input_ids(self, body: bytes) -> list[str]:
        """Those of the `referenced_ids` of which a body names an input item."""
        return stored.referenced_input_ids(body)

    def read(
        self,
        body: bytes,
        *,
        counting: bool = False,
        previous: tuple[list[Json], bytes] | None = None,
        referenced: Mapping[str, bytes] | None = None,
        inputs: Mapping[str, list[Json]] | None = None,
    ) -> Exchange:
        """Read a request's body, with the stored responses that it needs.

        `previous` is the `Exchange.items` and the whole reply's body of the response that it continues.
        `referenced` has the whole reply's body for each of its `referenced_ids` that was found.
        `inputs` has the `Exchange.items` for each of its `referenced_input_ids`.
        """
        with refusing():
            return read_request(body, previous, referenced or {}, inputs or {})

    def writer(
        self,
        style: Style,
        *,
        id: str,
        created: int = 0,
        input_tokens: int = 0,
        prompt_ids: Sequence[int] = (),
        after: int = -1,
    ) -> ResponsesWriter:
        """To resume, feed it from the first event: it sends only the frames numbered above `after`."""
        return ResponsesWriter(style, id, created, input_tokens, prompt_ids, after)

    def input_items(
        self,
        items: list[Json],
        *,
        id: str,
        after: str | None = None,
        limit: int = 20,
        order: str = "desc",
        referable: bool = False,
    ) -> bytes:
        """One page of the `Exchange.items` of the response `id`.

        With `referable`, an item that came without an id gets one that `referenced_input_ids` can trace.

        Raises:
            InvalidRequest: `after`, `limit` or `order` is out of range.
        """
        with refusing():
            return dumps(stored.page(items, id, after, limit, order, referable))

    def deleted(self, id: str) -> bytes:
        """The body that confirms a deletion."""
        return dumps({"id": id, "object": "response", "deleted": True})


RESPONSES = ResponsesAdapter()
"""The adapter for OpenAI's `/v1/responses`."""
