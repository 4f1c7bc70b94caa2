"""What the actor does to events between the parser and the bus.

A policy may change events, hold them back, end the stream or object to its result. Policies run inside the
actor's synchronous steps, so its one ending flushes whatever they hold. They do no I/O, and never talk to an
engine. The interface is provisional.
"""

from thinkroute.actors.policies.base import Chain, Policy

__all__ = ["Chain", "Policy"]
