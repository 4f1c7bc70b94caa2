"""thinkroute splits a reasoning model's output into typed events: its thinking, its answer and its calls.

    from thinkroute import Router, parse

    parse("qwen3", "<think>2 + 2.</think>Four.").content  # "Four."

These names are all that most programs need. Importing them loads neither torch nor transformers, nor any
library of the server. Rarer ones have homes of their own:

    thinkroute.schemas               every error, and the parts of a `Dialect` or a `Request`
    thinkroute.router.adapters       the three HTTP APIs, for a server of your own
    thinkroute.router.server         `Settings` and `ServedModel`, for `create_app`
    thinkroute.router.recordings     `Recorder` and `Recording`
    thinkroute.router.stores.redis   `RedisStore`
"""

from thinkroute.actors import Parser, detect_dialect, fold, get_dialect, parse
from thinkroute.router import Router, Stream
from thinkroute.router.engines import EmbeddedEngine, EnginePool, UpstreamEngine
from thinkroute.router.models import ChatModel, Model
from thinkroute.router.models.engine import Engine, Job, ModelProfile
from thinkroute.router.server import create_app
from thinkroute.schemas import (
    ContentChunk,
    Dialect,
    End,
    EngineBusy,
    EngineError,
    EngineLost,
    Event,
    Finished,
    Ids,
    InvalidRequest,
    Message,
    Options,
    ReasoningChunk,
    ReasoningRetracted,
    Request,
    Sampling,
    Text,
    ThinkrouteError,
    Tokens,
    Tool,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
    Turn,
    Usage,
)

__all__ = [  # noqa: RUF022 (grouped by use)
    # Parsing and routing
    "Router",
    "Stream",
    "Parser",
    "parse",
    "fold",
    "Options",
    "Dialect",
    "get_dialect",
    "detect_dialect",
    # What a source yields, besides text and ids
    "Text",
    "Ids",
    "End",
    # What comes out
    "Event",
    "ReasoningChunk",
    "ReasoningRetracted",
    "ContentChunk",
    "ToolCallStart",
    "ToolCallDelta",
    "ToolCall",
    "Tokens",
    "Finished",
    "Usage",
    "Turn",
    # Running a model
    "Model",
    "ChatModel",
    "UpstreamEngine",
    "EmbeddedEngine",
    "EnginePool",
    "Request",
    "Message",
    "Tool",
    "Sampling",
    "create_app",
    # An engine of your own
    "Engine",
    "Job",
    "ModelProfile",
    # Errors
    "ThinkrouteError",
    "InvalidRequest",
    "EngineError",
    "EngineBusy",
    "EngineLost",
]
