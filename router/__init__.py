"""Many streams, and the outside world.

`Router` opens, finds, watches and cancels streams. The sub-packages connect it to engines, APIs and stores.
This package may import `actors` and `schemas`.
"""

from thinkroute.actors.bus import Subscription
from thinkroute.actors.stream import Sender, Stream
from thinkroute.actors.summary import Summary
from thinkroute.router.router import Router
from thinkroute.router.stores import Store
from thinkroute.router.watch import Watcher

__all__ = ["Router", "Sender", "Store", "Stream", "Subscription", "Summary", "Watcher"]
