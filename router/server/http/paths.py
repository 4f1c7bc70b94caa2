"""The one spelling of a request's path, which the key checks and the routes both see.

Clients join a base URL and a route in many ways. All of these mean `/v1/chat/completions`:

    /chat/completions    /v1/v1/chat/completions    //v1//chat/completions/
"""

import re
from itertools import dropwhile

from starlette.types import Scope

_UNVERSIONED = ("health", "metrics")
# A client that takes the server for a proxy sends a whole URL, and uvicorn can leave it in the path.
_ORIGIN = re.compile(r"\Ahttps?://[^/]*", re.IGNORECASE)


def path_as_sent(scope: Scope) -> str:
    """A request's path within this app. A host that mounts the app leaves its prefix in `scope["path"]`."""
    path: str = _ORIGIN.sub("", scope["path"])
    prefix = scope.get("root_path", "")
    return path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path


def canonical(path: str) -> str:
    """`path` as the table of routes spells it."""
    segments = list(dropwhile(("", "v1").__contains__, path.split("/")))
    if segments[:1] == ["models"] and any(segments[1:]):
        # The rest is a model's name, and that of a folder may begin or end with a slash.
        return "/v1/" + "/".join(segments)
    if segments[:1] == ["inspect"]:
        # The page's links are relative, so at `/inspect/` they repeat that segment.
        return "/".join(["/inspect", *dropwhile("inspect".__eq__, filter(None, segments))])
    route = "/".join(filter(None, segments))
    return f"/{route}" if route in _UNVERSIONED else f"/v1/{route}"
