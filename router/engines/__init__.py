"""Token sources, and the `Model` that turns a request into a stream from one."""

from thinkroute.router.engines.base import Engine, EngineBusy, Job
from thinkroute.router.engines.embedded import EmbeddedEngine
from thinkroute.router.engines.model import Model
from thinkroute.router.engines.prompt import Prompt
from thinkroute.router.engines.recorder import Recorder
from thinkroute.router.engines.replay import Recording
from thinkroute.router.engines.upstream import UpstreamEngine

__all__ = [
    "EmbeddedEngine",
    "Engine",
    "EngineBusy",
    "Job",
    "Model",
    "Prompt",
    "Recorder",
    "Recording",
    "UpstreamEngine",
]
