"""The chat route: the upstream renders the prompt, and may have split the reply already.

`route` is the way in. `history` readies the messages, and `source` runs the one job. `markers` makes the
upstream's events what our own parser's would have been, and `sniffing` finds their dialect if none is named.
"""
