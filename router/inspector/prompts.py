"""A recorded prompt as the page shows it, and where it departs from the conversation's last turn."""

from functools import partial
from itertools import accumulate, pairwise

from anyio import to_thread
from msgspec.structs import replace

from thinkroute.router.inspector.folder import Folder, ListedFile, in_own_loop
from thinkroute.router.inspector.views import Departure, PromptView, StreamRow
from thinkroute.router.prompts.prefixes import shared_length
from thinkroute.router.recordings.output import trace_output
from thinkroute.schemas import InvalidRequest
from thinkroute.schemas.recording import RecordedPrompt

_TOKENS_INSTEAD = 48


async def prompt_view(folder: Folder, key: str) -> PromptView:
    """Raises `StreamNotFound`, or `InvalidRequest` if the file is damaged."""
    row, recording = await in_own_loop(lambda: folder.file(key).read(key))
    if recording is None:
        raise InvalidRequest(f"The recording is damaged. {row.error}")
    request, prompt = recording.header.request, recording.header.rendered
    route, body = (request.route, request.body) if request else (None, None)
    view = PromptView(route=route, body=body, pieces=None)
    if prompt is None:
        return view
    last = await _last_turn(folder, row, prompt) if prompt.follows else None
    return replace(
        view,
        pieces=await to_thread.run_sync(_pieces, prompt),
        ids=prompt.ids,
        markers=prompt.markers,
        departure=await in_own_loop(partial(_departure, prompt, last)) if last else None,
    )


async def _last_turn(folder: Folder, row: StreamRow, prompt: RecordedPrompt) -> ListedFile | None:
    """The latest stream that wrote the request's last assistant turn, or else that opened alike.

    Either may fail alone: a client may rewrite the turn, or trim the start of its conversation.
    """

    def likeness(entry: ListedFile) -> tuple[bool, bool]:
        is_earlier = entry.row.started < row.started and entry.row.state != "refused"
        if not is_earlier or (entry.row.labels.get("key"), entry.row.model) != caller:
            return False, False
        return entry.turn == prompt.follows, entry.conversation == prompt.conversation

    caller = row.labels.get("key"), row.model
    await folder.refresh(now=True)
    while True:
        best = max(folder.entries.values(), key=lambda one: (likeness(one), one.row.started), default=None)
        if not folder.unread or (best and all(likeness(best))):
            return best if best and any(likeness(best)) else None
        await folder.refresh()


def _departure(prompt: RecordedPrompt, last: ListedFile) -> Departure | None:
    _, recording = last.file.read(last.row.key)
    if recording is None or (earlier := recording.header.rendered) is None:
        return None
    ids, pieces = list(earlier.ids), _pieces(earlier)
    output = [token for token in trace_output(recording).tokens if not token.dropped]
    # An engine that gave text has said nothing of its ids, so then only the prompts are compared.
    if all(token.id is not None for token in output):
        for token in output:
            if token.joined:
                pieces[-1] += token.text
            elif token.id is not None:
                ids.append(token.id)
                pieces.append(token.text)
    shared = shared_length(ids, prompt.ids)
    return Departure(
        key=last.row.key,
        shared=shared,
        total=len(ids),
        within=None if shared == len(ids) else "prompt" if shared < len(earlier.ids) else "output",
        instead=pieces[shared : shared + _TOKENS_INSTEAD],
    )


def _pieces(prompt: RecordedPrompt) -> list[str]:
    return [prompt.text[start:end] for start, end in pairwise(accumulate(prompt.lengths, initial=0))]
