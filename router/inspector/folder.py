"""A folder of recordings as a list of rows. It is read bit by bit, and only while somebody looks."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NamedTuple, TypeVar

import anyio
from anyio import to_thread

from thinkroute.router.inspector.rows import damaged_row, recorded_row
from thinkroute.router.inspector.views import StreamRow
from thinkroute.router.recordings import Recording
from thinkroute.schemas import StreamNotFound, ThinkrouteError

T = TypeVar("T")

MAX_LISTED = 50_000
_SUFFIX = ".jsonl"
_READ_SECONDS = 0.25
# A folder may hold millions of files. Listing it takes at most this share of the time.
_SCAN_SHARE = 0.1


class File(NamedTuple):
    written: float
    size: int
    path: str

    def read(self, key: str) -> tuple[StreamRow, Recording | None]:
        """Its row and, unless it is damaged, its content. Blocks, and must run in an event loop."""
        try:
            recording = Recording.read(self.path)
            return recorded_row(key, recording, self.written), recording
        except OSError as error:
            fault = f"The file can't be read: {error.strerror}."
        except ThinkrouteError as error:
            fault = str(error).replace(f"{self.path}:", "Line ")
        return damaged_row(key, self.written, fault), None


class ListedFile(NamedTuple):
    """A file that has been read. `conversation` and `turn` are its prompt's digests, if it has one."""

    file: File
    row: StreamRow
    conversation: str | None
    turn: str | None


class Folder:
    """All who look share one. `entries` is replaced, never changed, so `is` tells whether there is news."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, ListedFile] = {}
        self.unlisted = 0
        self._unread: list[tuple[File, str]] = []  # the newest last
        self._next_scan = 0.0
        self._refreshing = anyio.Lock()

    @property
    def unread(self) -> int:
        return len(self._unread)

    async def refresh(self, *, now: bool = False) -> None:
        """Look for changes, if that is due or wanted `now`, and read for a moment."""
        async with self._refreshing:
            if now or monotonic() >= self._next_scan:
                await to_thread.run_sync(self._scan)
            if self._unread:
                await in_own_loop(self._read_some)

    def file(self, key: str) -> File:
        """Blocks. Raises `StreamNotFound`."""
        name = key + _SUFFIX
        entry = self.entries.get(key)
        # A key comes from a URL, so it mustn't lead out of the folder.
        if entry or os.path.basename(name) == name:
            path = entry.file.path if entry else os.path.join(self.path, name)
            if os.path.isfile(path):
                status = os.stat(path)
                return File(status.st_mtime, status.st_size, path)
        raise StreamNotFound("No stream or recording has that id.")

    def _scan(self) -> None:
        began, files = monotonic(), []
        with suppress(FileNotFoundError), os.scandir(self.path) as listing:
            for found in listing:
                # A file may go while we look.
                with suppress(OSError):
                    if found.name.endswith(_SUFFIX) and found.is_file():
                        status = found.stat()
                        key = os.fsencode(found.name[: -len(_SUFFIX)]).decode(errors="backslashreplace")
                        files.append((File(status.st_mtime, status.st_size, found.path), key))
        listed = sorted(files)[-MAX_LISTED:]
        self.unlisted, known = len(files) - len(listed), self.entries
        self._unread = [(file, key) for file, key in listed if key not in known or known[key].file != file]
        if gone := known.keys() - {key for _, key in listed}:
            self.entries = {key: entry for key, entry in known.items() if key not in gone}
        self._next_scan = began + (monotonic() - began) / _SCAN_SHARE

    def _read_some(self) -> None:
        deadline, read = monotonic() + _READ_SECONDS, {}
        while self._unread and monotonic() < deadline:
            file, key = self._unread.pop()
            row, recording = file.read(key)
            prompt = recording.header.rendered if recording else None
            read[key] = ListedFile(
                file, row, *((prompt.conversation, prompt.turn) if prompt else (None, None))
            )
        self.entries = self.entries | read


async def in_own_loop(work: Callable[[], T]) -> T:
    """Run `work` in a thread with an event loop of its own, which a replay's actor needs."""

    async def run() -> T:
        return work()

    return await to_thread.run_sync(anyio.run, run)
