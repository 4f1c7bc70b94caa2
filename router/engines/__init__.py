"""Engines run the model: each takes a job, and yields what the model writes. They parse nothing.

`models` owns the `Engine` interface, and this package implements it. It also exports what an engine is
used with: the `Model` that drives it, and the recordings that can stand in for it.
"""

from thinkroute.router.engines.embedded.engine import EmbeddedEngine
from thinkroute.router.engines.pool import EnginePool
from thinkroute.router.engines.upstream.chat_reply import ChatSource
from thinkroute.router.engines.upstream.engine import UpstreamEngine
from thinkroute.router.models.engine import Engine, Job
from thinkroute.router.models.model import Model
from thinkroute.router.recordings import Recorder, Recording

__all__ = [
    "ChatSource",
    "EmbeddedEngine",
    "Engine",
    "EnginePool",
    "Job",
    "Model",
    "Recorder",
    "Recording",
    "UpstreamEngine",
]
