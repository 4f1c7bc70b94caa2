"""Many streams, and the outside world."""

from thinkroute.actors.bus import Subscription
from thinkroute.actors.stream import Sender, Stream
from thinkroute.actors.summary import Summary
from thinkroute.router.router import Router
from thinkroute.router.stores import Store

__all__ = ["Router", "Sender", "Store", "Stream", "Subscription", "Summary"]
