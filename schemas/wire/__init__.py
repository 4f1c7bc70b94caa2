"""The bodies of the three HTTP APIs, as far as we read and write them.

This is data only. A list whose entries come in many types is a list of `Json`: the adapter looks at each
entry's `type`, and then converts it to that type's struct. So one odd entry needn't fail the whole body.
"""
