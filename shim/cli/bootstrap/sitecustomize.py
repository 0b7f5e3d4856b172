"""Installs shim at interpreter startup.

`shim run` adds this directory to PYTHONPATH, so Python imports this module automatically, in child processes too.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _install_shim() -> None:
    try:
        from shim.clients.installation import install_lazily
    except (ImportError, SyntaxError) as error:
        sys.stderr.write(f"shim run: {sys.executable} runs without shim, which it cannot import ({error}).\n")
    else:
        install_lazily()


def _run_shadowed_sitecustomize() -> None:
    """Executes the next `sitecustomize` module on `sys.path`, which this module shadows."""
    bootstrap_directory = os.path.dirname(__file__)
    remaining_paths = [path for path in sys.path[sys.path.index(bootstrap_directory) :] if path != bootstrap_directory]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", remaining_paths)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_install_shim()
_run_shadowed_sitecustomize()
