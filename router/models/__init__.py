"""A request's life on an engine.

`Model` is the one pipeline: it checks a request, has one of two routes make a prompt of it, and opens a
stream on the engine's reply. On the token route (`tokens/`) we render the prompt, send its ids, and can
steer. On the chat route (`chat/`) the upstream renders it. `engine` is the interface that both drive.

Nothing here holds output back. The stream's actor does that, through its parser and policies.
"""

from thinkroute.router.models.chat.markers import LeakedMarkers
from thinkroute.router.models.model import ChatModel, Model
from thinkroute.router.models.prompt import Prompt

__all__ = ["ChatModel", "LeakedMarkers", "Model", "Prompt"]
