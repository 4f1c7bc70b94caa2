"""Chat templates: loading one, running it, and learning what it takes.

Detection and serving both go through here, so a dialect is proved on the very renders that are served.
"""
