"""Keeps stored responses: in the store that replicas share or, without one, in this process.

`records.py` has the stored formats, `memory.py` is the store for a lone replica, and `responses.py` is what
the routes use. Nothing here reads or writes HTTP.
"""
