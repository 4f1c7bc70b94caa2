"""A request's life on an engine."""
