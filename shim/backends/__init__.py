"""HTTP requests to a backend, and the capabilities of each kind of backend.

`profiles.py` has one `Profile` per kind. `detection.py` identifies a server's kind, and caches the model constraints
that rejected requests reveal.
"""
