"""The models that a server offers, and which of them a request's `model` means."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from thinkroute.router.models.model import Model
from thinkroute.schemas import InvalidOptions, ModelNotFound, Options


class ServedModel(Struct, frozen=True):
    """A model with the names that requests reach it by, and the options that its output is parsed with."""

    model: Model
    name: str | None = None
    """`None` takes the model's own name."""
    aliases: Sequence[str] = ()
    options: Options = Options()

    @property
    def label(self) -> str:
        """The name in `/v1/models`, logs, metrics and labels."""
        return self.name or self.model.name

    def answers_as(self, asked: str) -> str:
        """The name in the reply to a request for `asked`. It is that name only if it means this model."""
        return asked if asked in self.aliases or asked in self.model.engine.adapters else self.label


class Catalog:
    """Looks up a name among the models, then their aliases and the adapters that their upstreams list.

    Raises:
        InvalidOptions: there is no model, a name means two, or `default` means none.
    """

    def __init__(self, models: Sequence[Model | ServedModel], default: str | None) -> None:
        self._models = [one if isinstance(one, ServedModel) else ServedModel(one) for one in models]
        if not self._models:
            raise InvalidOptions("A server needs at least one model.")
        self._default = default
        self.check()

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def check(self) -> None:
        """Check the names. A chat model may learn its name only when it is entered, so this runs twice."""
        named: dict[str, ServedModel] = {}
        for name, served in self._given_names():
            if name and named.setdefault(name, served) is not served:
                raise InvalidOptions(f"Two models have the name or alias {name!r}.")
        if self._default is not None and self._default not in named and "" not in named:
            raise InvalidOptions(f"The default model {self._default!r} isn't one of: {', '.join(named)}.")

    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._all_names()))

    def find(self, name: str) -> ServedModel:
        """The model that answers to `name`. Safe to call from any thread.

        Raises:
            ModelNotFound: there are several, none has that name, and none is the default. Or it is the name
                of an adapter that has been unloaded.
        """
        named = dict(reversed(list(self._all_names())))
        if name in named:
            return named[name]
        if not any(name in served.model.engine.known_adapters for served in self._models):
            if len(self._models) == 1:
                return self._models[0]
            if self._default is not None:
                return named[self._default]
        raise ModelNotFound(
            f"The model {name[:100]!r} doesn't exist. This server has: {', '.join(self.names())}.",
            param="model",
        )

    def _given_names(self) -> Iterator[tuple[str, ServedModel]]:
        yield from ((served.label, served) for served in self._models)
        yield from ((alias, served) for served in self._models for alias in served.aliases)

    def _all_names(self) -> Iterator[tuple[str, ServedModel]]:
        yield from self._given_names()
        for served in self._models:
            yield from ((adapter, served) for adapter in served.model.engine.adapters)
