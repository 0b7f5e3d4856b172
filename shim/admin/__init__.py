"""Operator queries on the store, shared by the commands and the console's pages.

A query takes a `StoreReader`, which opens the store read-only. So it never creates or migrates a store, and never
recovers a run as the app's reads do.
"""
