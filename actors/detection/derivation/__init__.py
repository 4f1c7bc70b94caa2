"""Derives a dialect from a chat template, by rendering turns that differ in one thing.

`turns` renders the turns, and `frame`, `think`, `calls` and `messages` read markers from their
differences. No module here knows a marker of any model. They only propose: `proof.py` decides.
"""
