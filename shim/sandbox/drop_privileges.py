"""A program that starts bubblewrap as the user `nobody`, for an app that runs as root.

`RLIMIT_NPROC` does not apply to root, even in a user namespace, and root owns the files that are mounted in the
sandbox. The arguments are a JSON list of the paths that bubblewrap needs, followed by its command line.
"""

import ctypes
import json
import os
import stat
import sys
from pathlib import Path

NOBODY = 65534
CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000


def _call_libc(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")


def _find_inaccessible_parent(path: Path) -> Path | None:
    return next((parent for parent in reversed(path.parents) if not parent.stat().st_mode & stat.S_IXOTH), None)


def _make_paths_accessible(paths: list[Path]) -> None:
    """Replaces each parent that `nobody` cannot traverse with a tmpfs that has only `paths`, in a private namespace."""
    inaccessible_parents = {path: parent for path in sorted(paths) if (parent := _find_inaccessible_parent(path))}
    if not inaccessible_parents:
        return
    _call_libc("unshare", CLONE_NEWNS)
    _call_libc("mount", None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None)
    sources = {path: os.open(path, os.O_PATH) for path in inaccessible_parents}
    for parent in set(inaccessible_parents.values()):
        _call_libc("mount", b"tmpfs", bytes(parent), b"tmpfs", ctypes.c_ulong(0), b"mode=755")
    for path, source in sources.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            (path.mkdir if stat.S_ISDIR(os.fstat(source).st_mode) else path.touch)()
        _call_libc("mount", b"/proc/self/fd/%d" % source, bytes(path), None, ctypes.c_ulong(MS_BIND | MS_REC), None)


if __name__ == "__main__":
    try:
        os.umask(0o022)
        os.chdir("/")
        _make_paths_accessible(list(map(Path, json.loads(sys.argv[1]))))
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    except OSError as error:
        sys.exit(f"Cannot drop root privileges to the user nobody: {error}")
    os.execve(sys.argv[2], sys.argv[2:], {})
