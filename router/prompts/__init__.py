"""Turns a `Request` into token ids. It does no I/O and knows nothing of engines or streams.

`Renderer` is the way in. A request passes these modules in order:

    size          refuses what can't fit, before any costly step
    images        puts notes in place of images
    conversation  writes the messages in the form that the template takes (see capabilities)
    template      renders them (in the sandbox), and has fallbacks for what the template can't render
    encoding      tokenizes what is new, and lets only our own marked tokens be tokens (see marks, cache)
"""
