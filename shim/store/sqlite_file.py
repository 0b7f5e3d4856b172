"""File system checks on a SQLite store: whether its disk is persistent, and whether its file or WAL was replaced.

The persistence check reads only the mount table and the environment.

Closing a descriptor of the store's file or its -shm would drop every lock that SQLite holds on it in this process, so
they are opened only after the file was replaced. SQLite does not lock the write-ahead log (WAL), so shim can lock it.
"""

import os
import re
import struct
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import sqlalchemy as sa

from shim.model.errors import StoreError

MOUNT_TABLE = Path("/proc/self/mountinfo")

_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")
_OVERLAY_FILE_SYSTEMS = ("overlay", "aufs", "fuse.fuse-overlayfs")
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "fuse")

# Substrings of a mount's host path that identify ephemeral storage, with a description of each.
_EPHEMERAL_HOST_PATHS = {
    "/kubernetes.io~empty-dir/": "in a Kubernetes emptyDir",
    "/io.containerd.grpc.v1.cri/containers/": "in a volume that belongs to one container",
    "/btrfs/subvolumes/": "in a container's own layer",
}

# Platforms, by a variable that each sets. On these, anything but the root file system may be a volume.
_PLATFORMS_WITH_DISKS = {
    "FLY_APP_NAME": "Fly.io",
    "RENDER": "Render",
    "RAILWAY_ENVIRONMENT_ID": "Railway",
    "CONTAINER_APP_NAME": "Azure Container Apps",
    "ECS_CONTAINER_METADATA_URI_V4": "Amazon ECS",
    "KUBERNETES_SERVICE_HOST": "Kubernetes",
}
# On these, every local disk is scratch space, even one with a mount of its own such as Lambda's /tmp.
_PLATFORMS_WITHOUT_DISKS = {
    "VERCEL": "Vercel",
    "NETLIFY": "Netlify",
    "AWS_LAMBDA_FUNCTION_NAME": "AWS Lambda",
    "K_SERVICE": "Cloud Run",
    "CLOUD_RUN_JOB": "Cloud Run",
    "GAE_SERVICE": "App Engine",
    "DYNO": "Heroku",
    "FUNCTIONS_WORKER_RUNTIME": "Azure Functions",
    "WEBSITE_SITE_NAME": "Azure App Service",
    "FC_FUNCTION_NAME": "Function Compute",
}


class _Mount(NamedTuple):
    """One line of the mount table."""

    point: Path
    file_system: str
    host_path: str


def require_persistent_disk(file: Path) -> None:
    """Raises StoreError, listing the alternatives, if `file` is on ephemeral storage."""
    if location := _describe_ephemeral_mount(_find_mount(file)):
        raise StoreError(
            f"The default store was not created: {file.parent} is {location}, so the next deploy or restart would "
            "discard every conversation. Choose one:\n"
            f"  A volume:    docker run -v shim-data:{file.parent} ...\n"
            "               or mount a persistent one anywhere, and set SHIM_STORE=sqlite:////data/store.db\n"
            "  PostgreSQL:  SHIM_STORE=postgresql://user:password@host/database, with shim's postgres extra\n"
            f"  This disk:   SHIM_STORE=sqlite:///{file}, if it does last or nothing needs to"
        )


def _describe_ephemeral_mount(mount: _Mount) -> str | None:
    """Returns a description of `mount` if it is ephemeral, or else None.

    Container layers, memory and `emptyDir` are recognized from the mount table, and hosting platforms from their
    environment variables.
    """
    for part, location in _EPHEMERAL_HOST_PATHS.items():
        if part in mount.host_path:
            return location
    if mount.file_system in _MEMORY_FILE_SYSTEMS:
        return f"in memory ({mount.file_system})"
    if mount.file_system in _OVERLAY_FILE_SYSTEMS:
        return "in a container's own layer"
    if mount.point == Path("/"):
        platforms = _PLATFORMS_WITHOUT_DISKS | _PLATFORMS_WITH_DISKS
    else:
        platforms = {} if mount.file_system.startswith(_NETWORK_FILE_SYSTEMS) else _PLATFORMS_WITHOUT_DISKS
    for variable, name in platforms.items():
        if os.environ.get(variable):
            return f"on the temporary disk of {name} ({variable} is set)"
    return None


def _find_mount(file: Path) -> _Mount:
    """Returns the mount that contains `file`. Without a mount table, as on Windows, returns the root."""
    mount = _Mount(Path("/"), "", "")
    try:
        lines = os.fsdecode(MOUNT_TABLE.read_bytes()).splitlines()
    except OSError:
        return mount
    for line in lines:
        fields = line.split(" ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), fields[4]))
        # The deepest mount wins, and of two at one point, the later.
        if file.is_relative_to(point) and point.is_relative_to(mount.point):
            mount = _Mount(point, fields[fields.index("-") + 1], fields[3])
    return mount


if sys.platform != "win32":  # On Windows a file that is open cannot be deleted or replaced, so nothing is locked.
    import fcntl

FileIdentity = tuple[int, int]
"""A file's device and inode, which distinguish it from a replacement at the same path."""

# Byte-range locks on the WAL, far past its end. The byte at this offset is locked while the WAL is examined or removed.
# Each connection locks one byte above it, its claim, whose offset identifies the file that the WAL belongs to.
_WAL_LOCK_OFFSET = 2**60


def get_sqlite_path(url: sa.URL) -> Path | None:
    """Returns the path of the store's file, or None for an in-memory store or PostgreSQL."""
    if url.get_backend_name() == "sqlite" and url.database and url.database != ":memory:":
        return Path(url.database)
    return None


class SqliteFile:
    """The path of a SQLite store, and the identities of its file and WAL when this process connected."""

    def __init__(self, path: Path, *, is_default: bool) -> None:
        self.path = path
        self.wal_has_deleted_text = False
        self._is_default = is_default
        self._path_string, self._wal_path, self._shm_path = str(path), f"{path}-wal", f"{path}-shm"
        self._identity: FileIdentity | None = None
        self._wal_identity: FileIdentity | None = None

    def create_if_missing(self) -> None:
        if not self.path.exists():
            self._require_persistent_disk()
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.path.exists(self._shm_path):  # A deleted store's, which another process may still have open.
                with self._lock_wal(create=True) as wal:
                    if wal and not self.path.exists():
                        self._unlink_wal()
            self.path.touch(mode=0o600)

    def require_writable(self) -> None:
        """Raises StoreError or OSError if the store could not be created or written. Writes nothing."""
        self._require_persistent_disk()
        directory = next(parent for parent in self.path.parents if parent.exists())
        if not directory.is_dir():
            raise NotADirectoryError(f"{directory} is not a directory")
        for path in (directory, self.path):
            if path.exists() and not os.access(path, os.W_OK):
                raise PermissionError(f"{path} cannot be written")

    def _require_persistent_disk(self) -> None:
        if self._is_default and not self.path.exists():
            require_persistent_disk(self.path)

    def has_wal(self) -> bool:
        return os.path.exists(self._path_string) and os.path.exists(self._wal_path)

    def build_read_only_uri(self) -> str:
        """Returns a URI that opens the store without changing any file in its directory."""
        if self.has_wal():
            mode = "mode=ro"  # Otherwise the last connection to close would checkpoint the WAL.
        elif os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK):
            mode = "mode=rw"  # Reading creates an empty WAL, which a read-only connection would leave behind.
        else:
            mode = "immutable=1"
        return f"{self.path.as_uri()}?{mode}"

    def record_identities(self) -> None:
        if not self._identity:
            if sys.platform == "linux":
                # A deleted file's inode is reused unless the file is open, and a fork closes the connection. Closing an
                # O_PATH descriptor drops no locks.
                weakref.finalize(self, os.close, os.open(self._path_string, os.O_PATH)).atexit = False
            self._identity = _get_file_identity(self._path_string)
        self._wal_identity = _get_file_identity(self._wal_path)

    def claim_wal(self) -> BinaryIO | None:
        """Locks the byte that identifies the WAL's file, until the returned file is closed or this process exits."""
        if sys.platform != "win32" and self._identity:
            with suppress(OSError):
                wal, offset = open(self._wal_path, "rb", buffering=0), _get_claim_offset(self._identity)  # noqa: SIM115
                if sys.platform == "linux":  # An OFD lock survives the closing of another connection in this process.
                    fcntl.fcntl(
                        wal, fcntl.F_OFD_SETLK, struct.pack("hhqqi0q", fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0)
                    )
                else:
                    fcntl.lockf(wal, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, offset)
                return wal
        return None

    def is_wal_claimed_for_another_file(self) -> bool:
        with suppress(OSError), self._lock_wal() as wal:
            if wal and (identity := _get_file_identity(self._path_string)):
                offset = _get_claim_offset(identity)
                return _is_locked(wal, _WAL_LOCK_OFFSET, offset - _WAL_LOCK_OFFSET) or _is_locked(wal, offset + 1)
        return False

    def is_wal_used_by_replacement(self) -> bool:
        """Returns whether a program that takes no claims uses this WAL for the replacement file."""
        if self.is_wal_replaced():
            return False
        with suppress(OSError), open(self._path_string, "r+b") as replacement:
            if _is_locked(replacement):
                with open(self._shm_path, "r+b") as index:
                    return _is_locked(index)
        return False

    def is_replaced(self) -> bool:
        """Returns whether the file was deleted, moved or replaced after this process first connected."""
        return self._identity is not None and _get_file_identity(self._path_string) != self._identity

    def is_wal_replaced(self) -> bool:
        return self._wal_identity is not None and _get_file_identity(self._wal_path) != self._wal_identity

    def remove_wal(self) -> None:
        """Removes a replaced file's WAL, which SQLite would otherwise apply to any new file at the same path."""
        with self._lock_wal() as wal:
            if wal and not self.is_wal_replaced():
                self._unlink_wal()

    def _unlink_wal(self) -> None:
        for name in (self._shm_path, self._wal_path):  # The WAL is last, since its claims block other processes.
            Path(name).unlink(missing_ok=True)

    @contextmanager
    def _lock_wal(self, *, create: bool = False) -> Iterator[BinaryIO | None]:
        """Yields the WAL, locked against removal by other shim processes, or None if one removed it first."""
        if sys.platform == "win32":
            yield None
        else:
            with open(os.open(self._wal_path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600), "r+b") as wal:
                fcntl.lockf(wal, fcntl.LOCK_EX, 1, _WAL_LOCK_OFFSET)
                yield wal if _get_file_identity(wal.fileno()) == _get_file_identity(self._wal_path) else None


def _get_claim_offset(identity: FileIdentity) -> int:
    return _WAL_LOCK_OFFSET + 1 + identity[1] % _WAL_LOCK_OFFSET


def _is_locked(file: BinaryIO, start: int = 0, length: int = 0) -> bool:
    """Returns whether another process has locked any of `length` bytes from `start`. A `length` of 0 has no end."""
    if sys.platform != "win32":
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _get_file_identity(name: str | int) -> FileIdentity | None:
    try:
        status = os.stat(name)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino
