"""The inspector: a web page that shows what a model got and wrote, for live and recorded streams.

`page/` holds its files, `views.py` the JSON that it reads, and the other modules make that JSON. The HTTP
routes are in `server/routes/inspector.py`.
"""
