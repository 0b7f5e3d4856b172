"""Files and vector stores, local or on a backend. An id's prefix shows whether its object is local.

`providers.py` has the interface that runs use for both kinds. `locations.py` selects a backend, and `ownership.py`
controls access on a shared one. `uploads.py`, `vector_stores.py`, `indexing.py` and `search.py` implement local objects.
`copies.py` decides when the store's copy of a backend's object replaces it. The same code then serves it as a local one.
"""
