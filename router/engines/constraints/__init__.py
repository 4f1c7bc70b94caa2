"""Translates call formats and schemas into what each engine's constrained decoding reads. No I/O.

A grammar only helps the model to write a good call. The actor checks each call whatever the engine did, so a
translation may admit more than the format does, but never less.
"""
