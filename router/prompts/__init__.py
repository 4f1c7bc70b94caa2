"""Turns a `Request` into token ids. It does no I/O and knows nothing of engines or streams.

`Renderer` is the way in. A request passes these modules in order:

    images        puts notes in place of images
    size          refuses what is far too long, before any costly step (see floor)
    conversation  fits the messages to what the template takes, which `actors.templates` has found out
    template      renders them, and has fallbacks for what the template fails on
                  and corrections for what it writes otherwise than its model expects (see typescript)
    encoding      tokenizes what is new, and lets only our own marked tokens be tokens (see marks, cache)
"""
