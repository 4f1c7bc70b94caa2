"""The bodies of the three HTTP APIs, as far as we read and write them.

A list whose entries come in many types, most of them none of our business, is a list of `Json`:
the adapter looks at each entry's `type`, and then converts it to that type's struct.
"""
