"""The request paths that shim handles. This module is imported during `import openai`, so it must import little."""

import re

from shim.model.content import FILE_PREFIX, VECTOR_STORE_PREFIX

_LOCAL_PATH = re.compile(rf"/?((assistants|threads)($|[/?])|files/{FILE_PREFIX}|vector_stores/{VECTOR_STORE_PREFIX})")
_FILE_PATH = re.compile(r"/?(files|vector_stores)($|[/?])")


def is_local_path(path: str) -> bool:
    """Returns whether shim always handles `path`: assistants, threads, and local files and vector stores."""
    return bool(_LOCAL_PATH.match(path))


def is_file_path(path: str) -> bool:
    """Returns whether `path` is for files or vector stores. `file_routing.py` routes those that are not local."""
    return bool(_FILE_PATH.match(path))
