"""The old home of `http/responses.py`."""

from thinkroute.router.server.http.responses import Client, Frames, respond  # noqa: F401
from thinkroute.router.server.http.responses import StreamingReply as Attended  # noqa: F401
