"""Failures that exist only over HTTP."""

from thinkroute.schemas import ThinkrouteError


class Refused(ThinkrouteError):
    """A request that gets `status`, and the message in its API's error body."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
