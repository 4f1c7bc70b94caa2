"""Token sources: each takes a job, and yields what the model writes. They parse nothing.

`Model`, `Prompt`, `Recorder` and `Recording` live in other packages, and are exported here too.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinkroute.router.engines.base import Engine, Job
from thinkroute.router.engines.chat_reply import ChatSource
from thinkroute.router.engines.embedded import EmbeddedEngine
from thinkroute.router.engines.pool import EnginePool
from thinkroute.router.engines.upstream import UpstreamEngine
from thinkroute.schemas import EngineBusy

if TYPE_CHECKING:
    from thinkroute.router.models.model import Model
    from thinkroute.router.models.prompt import Prompt
    from thinkroute.router.recordings.recorder import Recorder
    from thinkroute.router.recordings.replay import Recording

__all__ = [
    "ChatSource",
    "EmbeddedEngine",
    "Engine",
    "EngineBusy",
    "EnginePool",
    "Job",
    "Model",
    "Prompt",
    "Recorder",
    "Recording",
    "UpstreamEngine",
]

# These modules import this package, so they are loaded only when a name is asked for.
_ELSEWHERE = {
    "Model": "models.model",
    "Prompt": "models.prompt",
    "Recorder": "recordings.recorder",
    "Recording": "recordings.replay",
}


def __getattr__(name: str) -> Any:
    if name not in _ELSEWHERE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"thinkroute.router.{_ELSEWHERE[name]}"), name)
