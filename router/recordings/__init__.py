"""Recordings of streams: making one from a live stream, reading its file, and replaying it.

A recording holds what the source yielded, not the events. So a replay runs the same parser and policies
again, and needs no model, engine or download.
"""

from thinkroute.router.recordings.recorder import Recorder
from thinkroute.router.recordings.replay import Recording

__all__ = ["Recorder", "Recording"]
