"""The old home of `http/errors.py`."""

from thinkroute.router.server.http.errors import Refused  # noqa: F401
