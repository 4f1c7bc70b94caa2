"""One stream: its parser, its dialect, and the actor that owns them."""

from thinkroute.actors.detection.detect import detect_dialect
from thinkroute.actors.dialects import get_dialect
from thinkroute.actors.dialects.names import dialect_names
from thinkroute.actors.parser import Parser, fold, parse

__all__ = ["Parser", "detect_dialect", "dialect_names", "fold", "get_dialect", "parse"]
