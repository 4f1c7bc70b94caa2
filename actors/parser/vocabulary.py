"""Token ids as text, with a note of which characters were spelled from ordinary tokens (rule 24)."""

import codecs
import operator
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from thinkroute.actors.parser.lexicon import markers_of
from thinkroute.actors.parser.reader import SPELLED
from thinkroute.schemas import Dialect, InvalidItem, MissingTokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_Utf8 = codecs.getincrementaldecoder("utf-8")


class Vocabulary:
    """What each id stands for. An id is decoded once, the first time that any stream meets it."""

    def __init__(self, tokenizer: Any, dialect: Dialect) -> None:
        backend = self._backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not hasattr(backend, "id_to_token"):
            raise MissingTokenizer(
                f"{type(tokenizer).__name__} can't decode ids. Pass a fast tokenizer, as AutoTokenizer gives."
            )
        markers = markers_of(dialect)
        added = (token.content for token in backend.get_added_tokens_decoder().values())
        # Other markers, such as "</parameter>", may be a learned token and still be written in pieces.
        whole = (dialect.think.open, dialect.think.close) if dialect.think else ()
        atoms = {
            text for text in added if len(text.strip()) > 2 and any(text in marker for marker in markers)
        }
        atoms |= {text for text in (*whole, *dialect.ends) if backend.token_to_id(text) is not None}
        self._atoms = {backend.token_to_id(text): text for text in atoms}
        self._firsts = frozenset(text[0] for text in atoms)
        self._offsets = lru_cache(maxsize=1024)(self._find_atoms)
        # Decoders strip the first token's leading space, so each id is decoded after another.
        self._anchor = backend.encode("a", add_special_tokens=False).ids[-1:]
        self._anchor_size = len(self._decode([]))
        self._pieces: dict[int, str | bytes] = {}
        self.plain: dict[int, str] = dict(self._atoms)
        """The ids that mean just what their text would mean if it were fed."""

    def _decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(self._anchor + ids, skip_special_tokens=False))

    def piece(self, token: int) -> str | bytes:
        """A token's text, or its bytes if they aren't whole characters. Empty outside the vocabulary."""
        piece = self._pieces.get(token)
        if piece is None:
            name = self._backend.id_to_token(token) if 0 <= token < 2**32 else None
            if name is None:
                return ""
            piece = self._atoms.get(token) or self._decode([token])[self._anchor_size :]
            if "\ufffd" in piece:
                piece = _bytes_of(name) or piece
            elif self._firsts.isdisjoint(piece):
                self.plain[token] = piece
            self._pieces[token] = piece
        return piece

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """The text that each id adds. A character that is split over several belongs to the last."""
        decoder, pieces = Decoder(self), []
        for id in ids:
            plain = None if decoder.pending else self.plain.get(id)
            pieces.append(decoder.decode([id])[0] if plain is None else plain)
        if decoder.pending:
            pieces[-1] += decoder.flush()
        return pieces

    def utf8(self, token: int) -> bytes:
        piece = self.piece(token)
        return piece if isinstance(piece, bytes) else piece.encode()

    def is_marker(self, token: int) -> bool:
        return token in self._atoms

    def counts(self, marker: str, mask: str, position: int) -> bool:
        """Whether every piece of the marker that is one token came as that token."""
        offsets = self._offsets(marker)
        return not offsets or not any(mask.startswith(SPELLED, position + offset) for offset in offsets)

    def _find_atoms(self, marker: str) -> list[int]:
        """Where in a marker its special tokens begin."""
        return [
            found.start() for atom in self._atoms.values() for found in re.finditer(re.escape(atom), marker)
        ]


@lru_cache(maxsize=32)
def vocabulary_of(tokenizer: Any, dialect: Dialect) -> Vocabulary:
    return Vocabulary(tokenizer, dialect)


@cache
def byte_names() -> dict[int, str]:
    """The character that stands for each byte in the names of a byte-level BPE's tokens."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return dict(bytes_to_unicode())  # type: ignore[no-untyped-call]


@cache
def _byte_alphabet() -> dict[str, int]:
    return {char: byte for byte, char in byte_names().items()}


def _bytes_of(name: str) -> bytes | None:
    """The bytes of a SentencePiece byte token, or of a byte-level BPE token."""
    if found := _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(found[1])
    alphabet = _byte_alphabet()
    return bytes(map(alphabet.__getitem__, name)) if all(char in alphabet for char in name) else None


class Decoder:
    """One stream's ids as text. Unlike `tokenizers.DecodeStream`, it stays linear on invalid bytes."""

    __slots__ = ("_utf8", "pending", "vocabulary")

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.pending = False
        """A character has begun and not ended."""
        self._utf8 = _Utf8(errors="replace")

    def decode(self, ids: Iterable[int]) -> tuple[str, str]:
        """The text, and its mask."""
        texts, masks = [], []
        for token in ids:
            try:
                token = operator.index(token)
            except TypeError:
                raise InvalidItem(f"A token id must be an integer, not {type(token).__name__}.") from None
            piece = self.vocabulary.piece(token)
            if isinstance(piece, bytes):
                text = self._utf8.decode(piece)
                self.pending = bool(self._utf8.getstate()[0])
            else:
                text = self.flush() + piece if self.pending and piece else piece
            texts.append(text)
            masks.append((" " if self.vocabulary.is_marker(token) else SPELLED) * len(text))
        return "".join(texts), "".join(masks)

    def flush(self) -> str:
        """Give up on a character that has begun."""
        self.pending = False
        return self._utf8.decode(b"", final=True)
