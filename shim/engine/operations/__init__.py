"""The operations on assistants, threads, messages and runs.

Each is a plain function that blocks on the store, and takes the values in `model/inputs.py`. Async clients and the
gateway call the same functions on a thread pool.
"""
