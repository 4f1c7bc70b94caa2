"""Model families as data, and their detection from a chat template."""

from thinkroute.actors.dialects.detect import detect_dialect
from thinkroute.actors.dialects.loading import load_tokenizer
from thinkroute.actors.dialects.names import aliases_of, dialect_names, get_dialect

__all__ = ["aliases_of", "detect_dialect", "dialect_names", "get_dialect", "load_tokenizer"]
