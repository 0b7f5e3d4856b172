"""Requests on the runs of `translate` and `dispatch`, which exist only in this process's memory.

- `registry` retains each run that waits for tool outputs or has generated files, within limits of size and age.
- `routes` serves the app's Assistants and Files calls on such a run, before any access to the store.
- `worker` sends the request that continues the app's own, and queues its events.

A later request goes to the URL of the app's first one, with the same headers. So only a caller with the same key, or
the operator's, reaches the run.
"""
