"""One stream: its parser, its dialect, and the actor that owns them."""

from thinkroute.actors.dialects import detect_dialect, dialect_names, get_dialect
from thinkroute.actors.parser import Parser, fold, parse

__all__ = ["Parser", "detect_dialect", "dialect_names", "fold", "get_dialect", "parse"]
