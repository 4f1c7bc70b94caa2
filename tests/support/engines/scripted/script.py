"""What a scripted engine writes, and its record of what it was asked.

SCRIPT names a JSON file, which is read again for each request: {"delay": seconds a token, "rules": [[key,
reply], ...]}. The first rule whose key is in the prompt's last 400 characters gives the reply. If the prompt
already ends with the start of that reply, as when a stream is continued, only the rest is written.
"""

import json
import os

import numpy as np

TURN = "<|im_start|>assistant\n"


def reply(tokenizer, prompt_ids):
    """The reply's ids, and the delay before each."""
    with open(os.environ["SCRIPT"], encoding="utf-8") as file:
        script = json.load(file)
    tail = tokenizer.decode(list(prompt_ids[-2000:]), skip_special_tokens=False)
    text = next(text for key, text in script["rules"] if key in tail[-400:])
    text = text.removeprefix(tail.rpartition(TURN)[2])
    return tokenizer.encode(text, add_special_tokens=False).ids, script["delay"]


def sample(reply, mask, end):
    """The next id from the iterator `reply`. Those that a grammar's bitmask forbids are skipped."""
    if mask is None:
        return next(reply, end)
    allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
    token = next((token for token in reply if allowed[token]), end)
    return token if allowed[token] else int(allowed.argmax())


def logprob(token):
    """The same at every position, so the likeliest tokens are 0, 1, 2 and so on. It is exact in float32."""
    return -(token + 1) / 1024


def end_token(folder):
    """The id with which the model in this folder ends its turn."""
    with open(os.path.join(folder, "generation_config.json"), encoding="utf-8") as file:
        ends = json.load(file)["eos_token_id"]
    return ends[0] if isinstance(ends, list) else ends


def record(event, **fields):
    """Add a line to the file that JOURNAL names, if there is one."""
    if path := os.environ.get("JOURNAL"):
        with open(path, "a", encoding="utf-8") as file:
            print(json.dumps({"event": event, **fields}), file=file)


def record_request(id, prompt_ids, params, names):
    record("request", id=id, ids=list(prompt_ids), **{name: getattr(params, name) for name in names.split()})
