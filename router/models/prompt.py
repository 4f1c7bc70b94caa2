"""A request that has been made ready for an engine. This is data only."""

from typing import Self, TypeAlias

from msgspec import Struct

from thinkroute.actors.policies.guarantees import CompiledRequirements
from thinkroute.router.models.tokens.plan import Plan
from thinkroute.router.prompts.fallbacks import Fallback
from thinkroute.router.prompts.renderer import Awaited
from thinkroute.schemas import Request
from thinkroute.schemas.errors import Accuracy


class _PromptFields(Struct, frozen=True, kw_only=True):
    request: Request
    ids: list[int]
    """The prompt as it was rendered here. It is empty for a model without a tokenizer."""
    max_tokens: int
    """The request's limit, lowered to what the context has room for. 0 leaves it to a chat upstream."""
    ignored: tuple[str, ...] = ()
    """The names of the request's fields that this model or its engine can't honour."""
    fallbacks: tuple[Fallback, ...] = ()
    """What the chat template failed on, and so got in a plainer form."""
    exact_turns: int = 0
    """How many of the history's assistant turns have the ids that the model sampled."""

    @property
    def rendered_turns(self) -> int:
        """How many of them are as a template wrote them."""
        turns = sum(message.role == "assistant" for message in self.request.messages)
        return turns - self.request.prefill - self.exact_turns


class TokenPrompt(_PromptFields, frozen=True, kw_only=True, tag="tokens"):
    """A prompt whose ids go to the engine."""

    plan: Plan
    awaited: Awaited | None
    """`None` for a prefill, whose turn isn't the model's alone."""

    @property
    def tokens(self) -> int:
        return len(self.ids)


class ChatPrompt(_PromptFields, frozen=True, kw_only=True, tag="chat"):
    """A prompt that the upstream will render by itself."""

    tokens: int
    """An estimate."""
    requirements: CompiledRequirements


Prompt: TypeAlias = TokenPrompt | ChatPrompt
"""What `Model.prepare` gives and `Model.open` takes. Fields after `max_tokens` are provisional."""


class TokenCount(int):
    """A prompt's length in tokens, and how that number stands to the truth."""

    accuracy: Accuracy

    def __new__(cls, tokens: int, accuracy: Accuracy = "exact") -> Self:
        count = super().__new__(cls, tokens)
        count.accuracy = accuracy
        return count
