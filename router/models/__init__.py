"""A request's life on an engine: `Model` prepares it, opens its stream, and steers the engine.

This package joins `prompts`, `engines` and a `Router`. It parses nothing and holds no output back: the
stream's actor does both.
"""

from thinkroute.router.models.chat import ChatModel, LeakedMarkers
from thinkroute.router.models.model import Model
from thinkroute.router.models.prompt import Prompt

__all__ = ["ChatModel", "LeakedMarkers", "Model", "Prompt"]
