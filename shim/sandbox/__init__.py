"""Runs model-written Python code in isolation from the app.

Design:

- `sandboxes.get_or_start` returns the live `Sandbox` for a key. Every call blocks.
- A sandbox is one command whose last argument is a Python interpreter. `bubblewrap.py` builds it, or the user does.
- The interpreter runs the source of `runner.py`. `Channel` exchanges requests and files with it over standard streams.

Invariants:

1. Code runs only through the configured command. If that command fails to start, nothing runs.
2. The code shares a process with the runner, so every response is untrusted, and is limited in size and duration.
3. A sandbox that violates the protocol is terminated.
4. A path received from the sandbox is never opened on the host.
"""

from shim.sandbox.process import SandboxError, SandboxFileError
from shim.sandbox.sandbox import ExecutionResult, Sandbox, sandboxes

__all__ = ["ExecutionResult", "Sandbox", "SandboxError", "SandboxFileError", "sandboxes"]
