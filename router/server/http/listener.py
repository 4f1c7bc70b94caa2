"""The listening socket, whose options every accepted connection inherits."""

import socket
import sys
from contextlib import suppress

from thinkroute.schemas import InvalidOptions

# A Python that was built with old headers, as some of conda-forge's are, has no name for Linux's option.
_TCP_USER_TIMEOUT = getattr(socket, "TCP_USER_TIMEOUT", 18)


def bind(host: str, port: int, client_timeout: float) -> socket.socket:
    """A socket that is bound and doesn't listen yet, so that probes are refused while the model loads."""
    host = host.strip("[]")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    if sys.platform != "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if sys.platform == "linux":
        # A client that stops reading, or whose machine has gone, never closes its connection.
        # The kernel then does, which reaches us as any other disconnect.
        seconds = min(client_timeout, 32_000)
        listener.setsockopt(socket.IPPROTO_TCP, _TCP_USER_TIMEOUT, max(1, int(seconds * 1000)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, max(1, int(seconds / 2)))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InvalidOptions(
            f"Can't listen on {host} port {port}: {error.strerror}. Change --host or --port."
        ) from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def raise_file_limit() -> None:
    """A stream takes two sockets, and the usual soft limit of 1,024 would allow only 500."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if hard == resource.RLIM_INFINITY else hard, hard))
