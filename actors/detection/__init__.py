"""Finds the dialect that a chat template writes.

`detect` is the way in. `proof` renders test turns through the template and parses them back in each known
dialect, and `derivation` makes a new dialect where none passes. This package stands on `templates`,
`dialects` and `parser`.
"""
