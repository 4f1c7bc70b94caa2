"""Reads a call grammar off calls that differ in one thing.

Our own words (a name, a key, a value) cut a rendered call into gaps, and the gaps are the markers.
Where one gap holds two markers, a second rendering shows the border: a call with one more argument,
or one more call. Each function yields every reading that it finds plausible, the likeliest first.
Nothing here is trusted: the proof decides.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from thinkroute.actors.detection.derivation.markers import (
    atoms,
    borders,
    gaps,
    is_marker,
    splits,
    without_prefix,
    without_suffix,
)
from thinkroute.actors.detection.derivation.turns import (
    IDS,
    KEY,
    NAME,
    ONE_CALL,
    OTHER_KEY,
    OTHER_NAME,
    OTHER_VALUE,
    TWO_CALLS,
    VALUE,
    SampleCall,
)
from thinkroute.schemas import HeadedCalls, JsonCalls, LiteralCalls, Markers, TagCalls
from thinkroute.schemas.dialect import NO_MARKERS, CallSpec

RenderCalls: TypeAlias = Callable[[Sequence[SampleCall]], str | None]
"""Gives these calls as the template writes them, without the rest of the turn."""

_BRACKETS = {"(": ")", "{": "}", "[": "]"}
_NUMBER = 70913
_MARKUP = "Zq<a&b\nZq"


class CallFormatGuess(NamedTuple):
    calls: CallSpec
    end: str = ""
    """What follows the last call without closing anything. It ends the turn."""


class Surroundings(NamedTuple):
    """The text around the calls' bodies."""

    first: str
    between: str | None
    """`None` if the template writes only one call."""
    last: str


class Nesting(NamedTuple):
    """The markers around all calls and around each. Calls that have no block in common have no `block`."""

    block: Markers
    call: Markers
    separator: str = ""
    end: str = ""

    def outermost(self) -> tuple[Markers, Markers]:
        """As a grammar's `block` and `call`. A call that stands alone is its own block."""
        return (self.block, self.call) if self.block.open else (self.call, NO_MARKERS)


def guess_calls(write: RenderCalls) -> Iterator[CallFormatGuess]:
    for grammar in (_objects, _headed, _literal, _tags):
        yield from grammar(write)


# What stands around the calls


def _nestings(around: Surroundings) -> Iterator[Nesting]:
    first, between, last = around
    if between is None:
        yield Nesting(NO_MARKERS, Markers(first.strip(), last.strip()))
        return
    for closer, separator, opener in splits(between, last=last, first=first):
        block = Markers(without_suffix(first, opener).strip(), without_prefix(last, closer).strip())
        if block.open:
            yield Nesting(block, Markers(opener, closer), separator)
        else:
            yield Nesting(NO_MARKERS, Markers(opener, closer), separator, end=block.close)


def _with_inner_tags(nesting: Nesting) -> Iterator[Nesting]:
    """The nesting, after its reading as one block for each call, if each call has two tags around it."""
    opener, closer = nesting.call.open, nesting.call.close
    if not nesting.block.open and (inner := borders(opener)) and (outer := borders(closer)):
        block = Markers(opener[: inner[0]].strip(), closer[outer[-1] :].strip())
        call = Markers(opener[inner[0] :].strip(), closer[: outer[-1]].strip())
        yield nesting._replace(block=block, call=call)
    yield nesting


def _unbracketed(around: Surroundings) -> Surroundings | None:
    """What stands around the square brackets, if the calls are in a list."""
    first, last = around.first.rstrip(), around.last.lstrip()
    in_list = first.endswith("[") and last.startswith("]") and (around.between or ",").strip() == ","
    return Surroundings(first[:-1], None, last[1:]) if in_list else None


def _json_around(text: str | None, word: str, fits: Callable[[Any], bool]) -> tuple[str, Any, str] | None:
    """The smallest JSON object that holds this word and fits, with the text before and after it."""
    place = text.find(word) if text else -1
    while text and (place := text.rfind("{", 0, max(place, 0))) >= 0:
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, place)
            if word in text[place:end] and fits(value):
                return text[:place], value, text[end:]
    return None


# {"name": "f", "arguments": {...}}


def _objects(write: RenderCalls) -> Iterator[CallFormatGuess]:
    arguments = ONE_CALL[0].arguments

    def is_call(value: dict[str, Any]) -> bool:
        return any(member in (arguments, json.dumps(arguments)) for member in value.values())

    if not (found := _json_around(write(ONE_CALL), NAME, is_call)):
        return
    first, call, last = found
    pair = _json_around(write(TWO_CALLS), NAME, is_call)
    second = _json_around(pair[2], OTHER_NAME, lambda value: len(value) == len(call)) if pair else None
    around = Surroundings(first, second[0] if second else None, last)

    name_key = next((key for key, member in call.items() if member == NAME), None)
    keys = [key for key, member in call.items() if is_call({key: member}) and key != NAME]
    argument_keys = tuple(dict.fromkeys([*keys, "arguments", "parameters"]))
    listed = _unbracketed(around)

    def guess(block: Markers, separator: str = "", end: str = "") -> CallFormatGuess:
        calls = JsonCalls(
            block=block if block.open else NO_MARKERS,
            array=listed is not None,
            name_key=name_key,
            argument_keys=argument_keys,
            separator=separator,
            index_key=next((key for key, member in call.items() if member == "0"), ""),
        )
        return CallFormatGuess(calls, end if block.open else end or block.close)

    for nesting in _nestings(listed or around):
        if not nesting.block.open:
            yield guess(nesting.call, nesting.separator, nesting.end)
        else:  # Tags around each object count as a part of what stands before, between and after them.
            yield guess(Markers(first.strip(), last.strip()), (around.between or "").strip())


# f<arguments>{...}


def _headed(write: RenderCalls) -> Iterator[CallFormatGuess]:
    if not (found := _json_around(write(ONE_CALL), VALUE, ONE_CALL[0].arguments.__eq__)):
        return
    head, _, last = found
    first, named, middle = head.rpartition(NAME)
    if not named:
        return
    pair = _json_around(write(TWO_CALLS), VALUE, ONE_CALL[0].arguments.__eq__)
    between = None
    if pair and (second := _json_around(pair[2], OTHER_VALUE, TWO_CALLS[1].arguments.__eq__)):
        # Some templates close the block only when it has several calls.
        between, last = second[0].rpartition(OTHER_NAME)[0], second[2]

    fields: dict[str, Any] = {}
    for one, two in (IDS, "01", "12"):  # The call's id, or its number, may come before the name.
        opener, found_id, id_end = first.rpartition(one)
        if found_id and ((between is None and one in IDS) or (between or "").endswith(two + id_end)):
            first, between = opener, between and between.removesuffix(two + id_end)
            fields["id_end"] = id_end.strip()
            break
    if number := re.match(r"([^\w\s])[01]\b", middle):
        prefix = re.split(r"[^\w.]", first)[-1]
        first, between = first.removesuffix(prefix), between and between.removesuffix(prefix)
        fields["numbered"], middle = Markers(prefix, number[1]), middle[number.end() :]
    name_end = "\n" if middle.startswith("\n") else middle.strip() or middle
    if IDS[0] in middle:
        id_marker, _, middle = middle.partition(IDS[0])
        fields["id_marker"] = name_end = id_marker.strip()
        if name_end[:1] == middle.strip()[:1]:
            name_end = name_end[:1]  # The model may leave the id out.

    for whole in _nestings(Surroundings(first, between, last)):
        for nesting in _with_inner_tags(whole):
            block, call = nesting.outermost()
            if block.open:
                arguments = Markers(middle.strip())
                calls = HeadedCalls(block=block, call=call, name_end=name_end, arguments=arguments, **fields)
                yield CallFormatGuess(calls, nesting.end)


# f(key="value")


def _literal(write: RenderCalls) -> Iterator[CallFormatGuess]:
    if not (found := gaps(write(ONE_CALL), NAME, KEY, VALUE)):
        return
    first, bracket, assignment, last = found
    bracket, assign, quote = bracket.strip(), assignment.strip()[:1], assignment.strip()[1:].strip()
    if bracket not in _BRACKETS or assign not in ("=", ":"):
        return
    closing = quote + _BRACKETS[bracket]
    pair = gaps(write(TWO_CALLS), VALUE, OTHER_NAME)
    # A fixed word before each name, such as "call:".
    lead = word[0] if (word := re.search(r"\w+[:.]$", first)) else ""
    around = Surroundings(
        first.removesuffix(lead),
        without_prefix(pair[1], closing).removesuffix(lead) if pair else None,
        without_prefix(last, closing),
    )
    listed = _unbracketed(around)
    for nesting in _nestings(listed or around):
        block = nesting.block if nesting.block.open else nesting.call
        calls = LiteralCalls(
            block=block if block.open else NO_MARKERS,
            arguments=Markers(bracket, _BRACKETS[bracket]),
            assign=assign,
            lead=(nesting.call.open if nesting.block.open else "") + lead,
            array=listed is not None,
            delimiter="" if quote in ("'", '"') else quote,
        )
        yield CallFormatGuess(calls, nesting.end if block.open else block.close)


# <function=f><parameter=key>value</parameter></function>


def _tags(write: RenderCalls) -> Iterator[CallFormatGuess]:
    one = gaps(write(ONE_CALL), NAME, KEY, VALUE)
    more = gaps(write([SampleCall(NAME, {KEY: VALUE, OTHER_KEY: OTHER_VALUE})]), VALUE, OTHER_KEY)
    if not one or not more:
        return
    first, after_name, after_key, after_value = one
    pair = gaps(write(TWO_CALLS), VALUE, OTHER_NAME, KEY)
    key_close, value_open, fields = _around_value(write, after_key, more[1])

    readings = splits(more[1], last=after_value, first=after_name)
    own_key = ""
    if KEY in more[1]:  # The closing tag repeats the key, so values can nest.
        own_key = KEY + after_key
        value_close, _, key_open = (text.strip() for text in more[1].partition(own_key))
        readings = iter([(value_close, "", key_open)])
        fields["item"] = _item_key(write, key_open, key_close)

    for value_close, _, key_open in readings:
        closing = value_close + own_key
        if fields.get("json_key") == key_close and "string_key" not in fields:
            value_close = value_close.removeprefix('"').strip()
        name_end = without_suffix(after_name, key_open)
        naming = _name_end(name_end, without_suffix(pair[2], key_open) if pair else name_end)
        around = Surroundings(
            first, without_prefix(pair[1], closing) if pair else None, without_prefix(after_value, closing)
        )
        for whole in _nestings(around):
            for nesting in _with_inner_tags(whole):
                block, call = nesting.outermost()
                if call.open:
                    call = Markers(_spaced(call.open, first), call.close)
                else:
                    block = Markers(_spaced(block.open, first), block.close)
                if key_open and value_close and block.open:
                    key, value = (
                        Markers(_spaced(key_open, after_name), key_close),
                        Markers(value_open, value_close),
                    )
                    calls = TagCalls(block=block, call=call, key=key, value=value, **naming, **fields)
                    yield CallFormatGuess(calls, nesting.end)


def _spaced(opener: str, text: str) -> str:
    """The opener that `text` ends with, and any space after it, as in `<call name>`."""
    return opener + " " * bool(opener and text.endswith(opener + " "))


def _item_key(write: RenderCalls, key_open: str, key_close: str) -> str:
    """The key of a list's elements, in a format whose values nest."""
    found = gaps(write([SampleCall(NAME, {"zqlist": [VALUE]})]), "zqlist", key_open, key_close, VALUE)
    return found[2] if found else "item"


def _name_end(text: str, in_second_call: str) -> dict[str, Any]:
    """The fields for what follows a name, which may hold the call's number or id."""
    if text != in_second_call and (counter := re.search(rf"{IDS[0]}|\b[01]\b", text)):
        return {"name_end": text[: counter.start()], "index_end": text[counter.end() :].strip()}
    return {"name_end": text.strip() or "\n" * ("\n" in text)}


def _around_value(write: RenderCalls, after_key: str, after_value: str) -> tuple[str, str, dict[str, Any]]:
    """What closes a key, what opens a value, and the fields that say how a value is written."""
    padded = after_key.rstrip('"').endswith("\n") and after_value.lstrip('"').startswith("\n")
    fields: dict[str, Any] = {"padded": padded}
    if wrapped := gaps(write([SampleCall(NAME, {KEY: _MARKUP})]), KEY, _MARKUP):
        plain = gaps(write(ONE_CALL), VALUE) or wrapped
        opener, closer = wrapped[1].removeprefix(after_key), wrapped[2].removesuffix(plain[-1])
        if opener and opener != wrapped[1]:
            fields["verbatim"] = Markers(opener, closer)

    counted = gaps(write([SampleCall(NAME, {"zqcount": _NUMBER})]), "zqcount", str(_NUMBER))
    string, number = after_key.strip(), (counted[1] if counted else after_key).strip()
    if string.endswith('"') and string[:-1].strip() == number:  # Every value is JSON, strings too.
        key_close, value_open = _two_tags(number)
        return key_close, value_open, fields | {"json_key": key_close}
    if string == number:
        return *_two_tags(string), fields
    words = atoms(string)
    different = [
        place for place, pair in enumerate(zip(words, atoms(number), strict=False)) if len(set(pair)) > 1
    ]
    if len(different) == 1 and words[different[0]] == "string":
        key_close, type_end = "".join(words[: different[0]]), "".join(words[different[0] + 1 :])
        return key_close, "", fields | {"type_end": type_end}
    key_close = '"' + words[-1] if string.startswith('"') else number
    return key_close, "", fields | {"string_key": string, "json_key": number}


def _two_tags(text: str) -> tuple[str, str]:
    """The text between a key and its value, as the key's closer and the value's opener."""
    places = borders(text)
    if places and is_marker(text[: places[0]].strip()) and is_marker(text[places[0] :].strip()):
        return text[: places[0]].strip(), text[places[0] :].strip()
    return text, ""
