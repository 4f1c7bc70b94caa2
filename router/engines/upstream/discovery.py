"""Asks an upstream what it serves, picks our model among those, and checks that the tokenizers agree."""

import re
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from thinkroute.router.engines.upstream.connection import Connection
from thinkroute.router.engines.upstream.servers import (
    BY_OWNER,
    LLAMA_SERVER,
    OLLAMA,
    SGLANG,
    UNKNOWN,
    ServerKind,
)
from thinkroute.router.models.engine import ModelProfile

# Plain words with a few rare ones, whose ids differ between any two vocabularies.
PROBE_TEXT = "The quick brown fox reads 1234 harbour timetables, then: def route(tokens)"
# Engines pad a vocabulary to a round size, and GGUF files may lack a few added tokens.
VOCABULARY_TOLERANCE = 0.05
# The first Ollama that can be told not to cut a prompt.
LOWEST_OLLAMA = (0, 12, 6)


class LlamaMeta(Struct):
    n_ctx: int | None = None
    n_vocab: int | None = None


class Card(Struct):
    """One entry of /v1/models."""

    id: str = ""
    owned_by: str | None = None
    root: str | None = None
    """Where the weights came from: a name on the hub, or a folder."""
    parent: str | None = None
    """For an adapter, the model under it."""
    max_model_len: int | None = None
    meta: LlamaMeta | None = None

    @property
    def source(self) -> str:
        return self.root or self.id

    @property
    def context_length(self) -> int | None:
        return self.max_model_len or (self.meta.n_ctx if self.meta else None)


class _Cards(Struct):
    data: list[Card] | None = None


class _Version(Struct):
    version: str


class _SglangInfo(Struct):
    tokenizer_path: str
    has_image_understanding: bool | None = None


class SglangSettings(Struct):
    """From its /server_info, which says what its list of models doesn't."""

    max_req_input_len: int
    enable_deterministic_inference: bool | None = None
    """Without this, it ignores `seed`."""

    @property
    def context_length(self) -> int:
        """Less than the model's if the KV pool is smaller, or if speculative decoding reserves tokens."""
        return self.max_req_input_len + 6  # The longest prompt leaves that many for the reply.


class _LlamaInfo(Struct):
    modalities: dict[str, bool]


class _LlamaSlot(Struct):
    speculative: bool = False


class _OllamaInfo(Struct):
    capabilities: list[str]


class _LoadedModel(Struct):
    name: str
    context_length: int | None = None


class _LoadedModels(Struct):
    models: list[_LoadedModel]


class _Tokenized(Struct):
    tokens: list[int]


class Listing(Struct, frozen=True):
    """What an upstream says that it serves. It is empty if the upstream doesn't say."""

    server: ServerKind = UNKNOWN
    cards: tuple[Card, ...] = ()
    cuts_prompts: bool = False
    """It is an Ollama that is too old to be told not to."""

    @property
    def models(self) -> list[Card]:
        """The cards that aren't adapters. Of several names for the same weights, only the first."""
        distinct: dict[str, Card] = {}
        for card in self.cards:
            if not card.parent:
                distinct.setdefault(card.source, card)
        return list(distinct.values())

    def named(self, name: str) -> Card | None:
        """The card with exactly this name. An adapter that states no context length gets its model's."""
        by_id = {card.id: card for card in self.cards}
        # Ollama lists a name with its tag, and takes it without.
        card = by_id.get(name) or by_id.get(f"{name}:latest")
        if card and not card.context_length and (parent := by_id.get(card.parent or "")):
            return replace(card, max_model_len=parent.context_length)
        return card

    def like(self, name: str) -> Card | None:
        """The one model that a hub name or a folder surely means, by its name or where it came from."""
        models, short = self.models, _short(name)
        same = [card for card in models if card.root == name]
        alike = same or [card for card in models if short in (_short(card.id), _short(card.source))]
        return self.named(name) or (alike[0] if len(alike) == 1 else None)

    def choose(self, served: str | None, name: str) -> Card | None:
        """The card of our model, or `None` if the upstream lists others and it is none of them.

        `served` is the upstream's name for the model, if the user gave one, and `name` is ours.
        """
        if card := self.named(served) if served else self.like(name):
            return card
        models = self.models
        # Ollama's one model is merely the only one pulled so far.
        if len(models) > 1 or (models and self.server is OLLAMA and (served or name)):
            return None
        only = models[0] if models else Card(name)
        # llama-server answers to any name, so its one model's limits hold.
        return replace(only, id=served) if served else only

    @property
    def summary(self) -> str:
        """A sentence that names the models."""
        names = [card.id for card in self.models]
        more = f", and {len(names) - 20} more" if len(names) > 20 else ""
        return f"The upstream serves {', '.join(names[:20]) or 'no model'}{more}."

    def adapters(self, model: Card) -> tuple[str, ...]:
        names = {card.id for card in self.cards if card.id == model.id or card.root == (model.root or "")}
        return tuple(card.id for card in self.cards if card.parent in names)


def _short(name: str) -> str:
    return PurePosixPath(name.lower()).name.removesuffix(".gguf").removesuffix("-gguf")


async def list_models(connection: Connection, before: Listing | None = None) -> Listing:
    """What the upstream serves. `before` is what it said the last time.

    Raises:
        EngineLost, EngineBusy: it isn't ready to say.
    """
    answer = await connection.query("models", _Cards)
    if answer is None:
        return Listing()
    cards = tuple(answer.data or ())
    if before and cards and cards == before.cards and not before.cuts_prompts:
        return before
    if server := BY_OWNER.get(cards[0].owned_by or "") if cards else None:
        return Listing(server, cards)
    stated = await connection.query_if_able("/api/version", _Version)
    found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", stated.version) if stated else None
    version = tuple(map(int, found.groups())) if found else ()
    # A build from source says 0.0.0. Other servers imitate the route with an old number, but not this owner.
    is_old = (0, 0, 0) < version < LOWEST_OLLAMA
    if (version and not is_old) or any(card.owned_by == "library" for card in cards):
        return Listing(OLLAMA, cards, cuts_prompts=is_old)
    return Listing(UNKNOWN, cards)


async def ollama_context(connection: Connection, model: str) -> int | None:
    """The context with which Ollama has loaded a model. That depends on its settings and its memory."""
    loaded = await connection.query_if_able("/api/ps", _LoadedModels)
    lengths = {one.name: one.context_length for one in loaded.models} if loaded else {}
    return lengths.get(model) or lengths.get(f"{model}:latest")


async def sglang_settings(connection: Connection) -> SglangSettings | None:
    return await connection.query_if_able("/server_info", SglangSettings)


async def llama_drafts(connection: Connection) -> bool:
    """Whether a llama-server says that it uses speculative decoding."""
    slots = await connection.query_if_able("/slots", list[_LlamaSlot])
    return any(slot.speculative for slot in slots or ())


async def origin(connection: Connection, listing: Listing, card: Card) -> str:
    """Where the upstream loaded a model's tokenizer from, or else its name for the model."""
    # SGLang's card only repeats the served name.
    if listing.server is SGLANG and (info := await connection.query_if_able("/model_info", _SglangInfo)):
        return info.tokenizer_path
    return card.source


async def can_see(connection: Connection, listing: Listing, card: Card) -> bool | None:
    """Whether the upstream's model takes images, if the upstream says. vLLM doesn't."""
    if listing.server is OLLAMA:
        ollama = await connection.query_if_able("/api/show", _OllamaInfo, {"model": card.id})
        return None if ollama is None else "vision" in ollama.capabilities
    if listing.server is LLAMA_SERVER:
        llama = await connection.query_if_able("/props", _LlamaInfo)
        return None if llama is None else llama.modalities.get("vision")
    if listing.server is SGLANG:
        sglang = await connection.query_if_able("/model_info", _SglangInfo)
        return None if sglang is None else sglang.has_image_understanding
    return None


async def token_mismatch(connection: Connection, card: Card, profile: ModelProfile) -> str | None:
    """Why the upstream can't take this model's token ids. `None` if it can, or if that can't be told."""
    if difference := await _difference(connection, card, profile.tokenizer):
        return (
            f"The tokenizer of {profile.name} doesn't match the upstream's model {card.id}: {difference}. "
            "Give --model the model that the upstream runs."
        )
    return None


async def _difference(connection: Connection, card: Card, tokenizer: Any) -> str | None:
    ours, theirs = len(tokenizer), card.meta.n_vocab if card.meta else None
    if theirs and abs(theirs - ours) > VOCABULARY_TOLERANCE * ours:
        return f"it has {ours} tokens, and the upstream's has {theirs}"
    text = PROBE_TEXT + (tokenizer.eos_token or "")
    # llama-server reads `content`, and the others `prompt`.
    body = {"model": card.id, "prompt": text, "content": text, "add_special_tokens": False}
    answer = await connection.query_if_able("/tokenize", _Tokenized, body)
    if answer is None:
        return None
    # Two implementations of one tokenizer may cut a text differently. What matters is what the ids mean.
    if not all(0 <= id < ours for id in answer.tokens):
        return "the upstream uses ids that it doesn't have"
    meant = tokenizer.decode(answer.tokens, clean_up_tokenization_spaces=False)
    if "".join(text.split()) not in "".join(meant.split()):
        return "the same ids mean other text to the upstream"
    if tokenizer.eos_token and tokenizer.eos_token_id not in answer.tokens:
        return f"the upstream doesn't have its token {tokenizer.eos_token}"
    return None
