"""The token route: we render the prompt, send its ids, and so can continue a reply from any token.

`route` is the way in. `plan` decides how a request is steered, `steering` holds the rules that it picks
from, and `generation` runs the engine's jobs by them, keeping their tokens in a `transcript`.
"""
