"""The three HTTP APIs as pure translations: a body into a `Request`, and events into wire events.

`messages/`, `responses/` and `chat/` each hold one API's reader and writer, and the files beside them hold
what the three share. Nothing here does I/O, reads a clock or knows a model.
"""

from thinkroute.router.adapters.adapter import Adapter
from thinkroute.router.adapters.chat import CHAT
from thinkroute.router.adapters.exchange import Exchange, Reply, Style
from thinkroute.router.adapters.messages import MESSAGES
from thinkroute.router.adapters.models import model_body, models_body
from thinkroute.router.adapters.responses import RESPONSES
from thinkroute.router.adapters.writer import Writer

__all__ = [
    "CHAT",
    "MESSAGES",
    "RESPONSES",
    "Adapter",
    "Exchange",
    "Reply",
    "Style",
    "Writer",
    "model_body",
    "models_body",
]
