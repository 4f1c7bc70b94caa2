"""What all routes share: the connection, the gate, reading a body, and writing a reply.

Nothing here knows a model or a stored response.
"""
