"""The HTTP server: `create_app` gives it as an ASGI app, and `thinkroute serve` runs that in a process.

`routes/` answers requests, `http/` holds what all routes share, and `storage/` keeps responses.
Importing this package needs none of the `server` extra, so the command line can read its defaults.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from thinkroute.router import Store
from thinkroute.router.models import Model
from thinkroute.router.server.catalog import Catalog, ServedModel
from thinkroute.router.server.keys import Keys
from thinkroute.router.server.settings import ReplyStep, Settings
from thinkroute.schemas import MissingExtra

if TYPE_CHECKING:
    from thinkroute.router.server.app import App

__all__ = ["ServedModel", "Settings", "create_app"]


def create_app(
    models: Model | ServedModel | Sequence[Model | ServedModel],
    *,
    default_model: str | None = None,
    api_keys: Mapping[str, str] | Sequence[str] = (),
    admin_key: str | None = None,
    store: Store | None = None,
    step: ReplyStep | None = None,
    settings: Settings | None = None,
) -> "App":
    """The server as an ASGI app, to run, mount or wrap. It enters the models when it starts.

    `default_model` answers a request that names none of several models. `api_keys` is a list of keys,
    or a mapping from a name to its key. `step` gets each reply's events as an async iterator, and
    what it yields is the reply.

    Raises:
        InvalidOptions: a setting is out of range, or a name or a key is empty or used twice.
        MissingExtra: the `server` extra isn't installed.
    """
    try:
        from thinkroute.router.server.app import App
    except ModuleNotFoundError as error:
        raise missing_extra(error) from None
    catalog = Catalog(models if isinstance(models, Sequence) else [models], default_model)
    return App(catalog, Keys(api_keys, admin_key), (settings or Settings()).checked(), store, step)


def missing_extra(error: ModuleNotFoundError) -> MissingExtra:
    return MissingExtra(f"This needs {error.name}. Install thinkroute with its `server` extra.")
