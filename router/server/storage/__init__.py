"""Keeps stored responses, in this process and in the store that replicas share.

`records.py` has the stored formats, `cache.py` keeps them within their limits, and `responses.py` is what
the routes use. Nothing here reads or writes HTTP.
"""
