"""The wire format of each Assistants API: request validation, JSON representations and error messages.

This package does not access the store and does no HTTP. A dialect consists of:

- `<name>_requests.py`: pydantic models that validate request bodies and convert them to `model/inputs.py` values
- `<name>_rendering.py`: functions that render objects, events and errors as JSON
- a `Dialect` in `registry.py`, and its routes in `api/routes.py`
"""
