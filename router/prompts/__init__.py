"""Turns a `Request` into token ids. It does no I/O and knows nothing of engines or streams.

`Renderer` is the way in. A request passes these modules in order:

    size          refuses what can't fit, before any costly step
    images        puts notes in place of images
    conversation  fits the messages to what the template takes, which `actors.templates` has found out
    template      renders them, and has fallbacks for what the template fails on
    encoding      tokenizes what is new, and lets only our own marked tokens be tokens (see marks, cache)
"""
