"""The Assistants API, independent of any dialect.

`operations` handles requests, `runner` executes runs, and `tools` implements each tool. Each imports only those after
it. The modules in this directory are shared by all three: the `CallContext` and its parts in `context`, and access
control in `access`.
"""
