"""A model of any dialect with no download, on an engine that follows a script in this process."""

from contextlib import asynccontextmanager
from functools import cache

import anyio
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from thinkroute.actors import get_dialect
from thinkroute.router.engines import Engine, Model
from thinkroute.schemas import End, Ids, Usage

HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]
CHATML = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]


@cache
def byte_tokenizer():
    """One token for each byte, and one for each of ChatML's and Harmony's markers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*CHATML, *HARMONY])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def encode(text):
    return byte_tokenizer().encode(text, add_special_tokens=False)


def decode(ids):
    return byte_tokenizer().backend_tokenizer.decode(ids, skip_special_tokens=False)


def logprob_of(id):
    return -(id + 1) / 128


def described(ids, top):
    """Ids as an engine gives them to a job that asks for `top` alternatives, which are the next ids."""
    if top is None:
        return ids
    likeliest = [{other: logprob_of(other) for other in range(id, id + top)} for id in ids]
    return Ids(ids, list(map(logprob_of, ids)), likeliest if top else None)


class ScriptedEngine(Engine):
    """Gives each job the next reply, and repeats the last. It applies no grammar.

    A reply is a text or its ids, an exception to refuse the job with, a pair of those two for a death,
    or a function from the job to one of those.
    """

    grammars = True

    def __init__(self, *replies, batch=1):
        self.replies, self.batch = list(replies), batch
        self.jobs = []

    def written(self, index=-1):
        """What a job's prompt has beyond the chat template's text."""
        return decode(self.jobs[index].ids).rpartition("[end of history]")[2]

    @asynccontextmanager
    async def generate(self, job):
        self.jobs.append(job)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        reply = reply(job) if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        yield self.items(job, *(reply if isinstance(reply, tuple) else (reply, None)))

    async def items(self, job, text, error):
        whole = encode(text) if isinstance(text, str) else text
        ids = whole[: job.max_tokens]
        for start in range(0, len(ids), self.batch):
            await anyio.lowlevel.checkpoint()
            yield described(ids[start : start + self.batch], job.logprobs)
        if error and ids == whole:
            raise error
        usage = Usage(input_tokens=len(job.ids), output_tokens=len(ids))
        yield End("stop" if ids == whole else "length", usage)


class Yields(Engine):
    """Answers any job with these items. An exception among them is raised."""

    grammars = True

    def __init__(self, *items):
        self.items = items

    @asynccontextmanager
    async def generate(self, job):
        async def items():
            for item in self.items:
                if isinstance(item, Exception):
                    raise item
                yield item

        yield items()


@cache
def _model(dialect, opening, settings):
    turn = get_dialect(dialect).turn.open
    template = (
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}[end of history]"
        + "{{ "
        + repr(turn + opening)
        + " }}"
    )
    return Model(
        byte_tokenizer(),
        ScriptedEngine(),
        name="tiny",
        dialect=dialect,
        chat_template=template,
        **dict(settings),
    )


def tiny_model(engine, dialect="qwen3", opening="", **settings):
    """A model whose prompts end with the dialect's turn opener and `opening`."""
    model = _model(dialect, opening, tuple(settings.items()))
    model.engine = engine
    return model
