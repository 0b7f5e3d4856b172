"""The built-in bubblewrap sandbox: its mounts, command line, start-up advice and resource monitor.

The sandbox can read only system programs and libraries, and one Python installation. No prefix is mounted in full: apps
are often in /usr/src/app, a virtual environment may be the project directory, its `activate` script may export keys,
and its packages may include the app.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import Distribution, distributions
from importlib.resources import files
from pathlib import Path

from shim.sandbox.process import MB, SandboxError
from shim.settings.schema import SandboxSettings

LIBRARIES = ("pandas", "matplotlib", "numpy", "scipy", "sympy", "seaborn", "scikit-learn", "openpyxl", "pillow")
"""The distributions that are mounted from the app's environment, together with their dependencies."""

_SYSTEM_PATHS = (
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"),
    *("/etc/fonts", "/usr/share/fonts", "/usr/share/fontconfig", "/usr/share/zoneinfo"),
    *("/etc/matplotlibrc", "/usr/share/matplotlib"),  # Debian's location for matplotlib's data.
)
_INSPECT_PYTHON_SCRIPT = (
    "import json, site, sys; print(json.dumps([sys.executable, sys.prefix, sys.base_prefix, site.getsitepackages()]))"
)


@dataclass(frozen=True)
class MountPlan:
    """The host paths to mount, in three layers: `system`, then `hidden` over it, then `packages` over both."""

    python: Path
    system: list[Path]
    hidden: list[Path]
    """The package directories inside `system`, which an empty tmpfs masks."""
    packages: list[Path]

    def exposes_path(self, path: Path) -> bool:
        def is_under(directories: list[Path]) -> bool:
            return any(path.resolve().is_relative_to(directory.resolve()) for directory in directories)

        return is_under(self.packages) or (is_under(self.system) and not is_under(self.hidden))


def build_mount_plan(python: str | None) -> MountPlan:
    """Returns the mount plan for the interpreter `python`, or for the app's interpreter if it is None."""
    executable, prefix, base, directories = _inspect_python(python or sys.executable)
    libraries = [home / name for home in (base, base.resolve()) for name in ("lib", "lib64")]
    system = _filter_existing_paths(
        [*map(Path, _SYSTEM_PATHS), *libraries, executable.resolve(), prefix / "pyvenv.cfg"]
    )
    hidden = _filter_existing_paths([path for directory in system for path in directory.glob("python*/*-packages")])
    packages = (
        directories
        if python
        else [path for directory in directories for path in _list_library_paths(directory, tuple(directories))]
    )
    return MountPlan(executable, system, hidden, _filter_existing_paths(packages))


def _filter_existing_paths(paths: list[Path]) -> list[Path]:
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]


@cache
def _inspect_python(python: str) -> tuple[Path, Path, Path, list[Path]]:
    """Returns the executable, prefix, base prefix and package directories of the interpreter `python`."""
    try:
        command = [shutil.which(os.path.expanduser(python)) or python, "-I", "-c", _INSPECT_PYTHON_SCRIPT]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=30)
        executable, prefix, base, directories = json.loads(result.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        cause = getattr(error, "strerror", None) or "it is not a Python 3 interpreter"
        raise SandboxError(
            f"The sandbox cannot start: {python} cannot be run ({cause}). "
            "Set `python` under [sandbox] to the bin/python of a virtual environment."
        ) from None
    return Path(executable), Path(prefix), Path(base), list(map(Path, directories))


@cache
def _list_library_paths(directory: Path, directories: tuple[Path, ...]) -> list[Path]:
    """Returns the entries of the package `directory` that belong to `LIBRARIES` or their dependencies."""
    names: set[str] = set()
    for distribution in _iter_required_distributions(directories):
        # Debian's packages have no RECORD.
        lines = (distribution.read_text("RECORD") or distribution.read_text("top_level.txt") or "").splitlines()
        names |= {re.split("[/,]", line)[0] for line in lines} or {distribution.name}
    names |= {f"{name}.py" for name in names}
    return [directory / name for name in sorted(names - {"", ".", "..", "__pycache__"})]


def _iter_required_distributions(directories: tuple[Path, ...]) -> Iterator[Distribution]:
    names = list(LIBRARIES)
    for name in names:
        for distribution in distributions(name=name, path=list(map(str, directories))):
            yield distribution
            dependencies = [
                re.split(r"[^\w.-]", requirement)[0]
                for requirement in distribution.requires or []
                if "extra" not in requirement
            ]
            names += [requirement for requirement in dependencies if requirement not in names]


OVERHEAD_TASK_COUNT = 3
"""Bubblewrap's init process and the supervisor's two threads, which count towards `RLIMIT_NPROC`."""

_ISOLATION_OPTIONS = (
    "--unshare-all --unshare-user --disable-userns --die-with-parent --new-session --cap-drop ALL --clearenv"
)
_CONTAINER_ADVICE = "Or set `sandbox` to a container's command."


def build_command(settings: SandboxSettings) -> list[str]:
    """Returns the command line up to and including the Python interpreter."""
    if sys.platform != "linux":
        raise SandboxError("The sandbox cannot start: bubblewrap needs Linux. Set `sandbox` to a container's command.")
    if not (program := shutil.which("bwrap")):
        raise SandboxError(
            "The sandbox cannot start: bubblewrap is not installed. "
            f"Install it, as with `apt-get install bubblewrap`. {_CONTAINER_ADVICE}"
        )
    plan = build_mount_plan(settings.python)
    if plan.exposes_path(Path.cwd()):
        raise SandboxError(
            f"The sandbox cannot start: it could read the app's working directory, {Path.cwd()}, "
            "which is among its programs and libraries. Run the app from another directory."
        )
    program = os.path.realpath(program)
    arguments = [program, *_ISOLATION_OPTIONS.split(), "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    for directory in ("/tmp", "/mnt/data", "/dev/shm"):
        arguments += ["--size", str(settings.disk_mb * MB), "--tmpfs", directory]
    arguments += _build_mount_arguments(plan)
    for name, value in {"HOME": "/tmp", "LANG": "C.UTF-8", "PATH": f"{plan.python.parent}:/usr/bin:/bin"}.items():
        arguments += ["--setenv", name, value]
    # /dev and / are tmpfs mounts without a size limit, so they must be read-only.
    arguments += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/mnt/data", str(plan.python), "-I"]
    if os.geteuid() != 0:
        return arguments
    # conda's bubblewrap loads its libraries from ../lib.
    required_paths = [*plan.system, *plan.packages, Path(program), Path(program).parent.parent / "lib"]
    launcher = files(__package__).joinpath("drop_privileges.py").read_text(encoding="utf-8")
    paths = json.dumps([os.path.realpath(path) for path in required_paths if path.exists()])
    return [sys.executable, "-I", "-S", "-c", launcher, paths, *arguments]


def _build_mount_arguments(plan: MountPlan) -> list[str]:
    def build_bind_arguments(paths: list[Path]) -> list[str]:
        return [argument for path in paths for argument in ("--ro-bind", os.path.realpath(path), str(path))]

    # A path inside a mounted directory needs no mount, and cannot have one if it is a symbolic link.
    outermost = [path for path in plan.system if not set(path.parents) & set(plan.system)]
    arguments = build_bind_arguments(outermost)
    if plan.python not in plan.system and not set(plan.python.parents) & set(plan.system):
        arguments += ["--symlink", os.path.realpath(plan.python), str(plan.python)]
    hidden = [str(directory) for directory in plan.hidden if not directory.is_symlink()]
    arguments += [argument for directory in hidden for argument in ("--tmpfs", directory)]
    arguments += build_bind_arguments(plan.packages)
    return arguments + [argument for directory in hidden for argument in ("--remount-ro", directory)]


def get_startup_advice(output: str) -> str:
    """Returns the remedy for a start-up failure, given bubblewrap's `output`."""
    if "Unknown option" in output:
        return f"Install bubblewrap 0.8 or later. {_CONTAINER_ADVICE}"
    if "drop root privileges" in output:
        return f"Run the app as another user, or keep its Python outside private directories such as /root. {_CONTAINER_ADVICE}"
    if "bwrap:" in output and any(keyword in output for keyword in ("namespace", "not permitted", "ermission")):
        return (
            "This system does not let bubblewrap create its namespaces. In Docker, the default seccomp filter forbids "
            "them: see docs/guides/sandbox.md for the options of `docker run`. On Ubuntu 24.04 and later, "
            f"AppArmor does: give bwrap a profile that allows `userns`. {_CONTAINER_ADVICE}"
        )
    return "Check that `python` under [sandbox] is Python 3.9 or later, and that the limits allow it to start."


class UsageMonitor:
    """Measures the total CPU and memory use of a sandbox's processes from the host. Kernel limits are per process."""

    def __init__(self, settings: SandboxSettings) -> None:
        self._settings = settings
        self._cpu_seconds = self._background_cpu_seconds = 0.0

    def find_exceeded_limit(self, pid: int, is_running_code: bool) -> str | None:
        """Returns a clause that describes the limit that `pid` and its descendants have exceeded, or None."""
        stats_by_pid = dict(_iter_process_tree(pid))
        cpu_seconds = sum(int(ticks) for fields in stats_by_pid.values() for ticks in fields[11:15]) / os.sysconf(
            "SC_CLK_TCK"
        )
        self._background_cpu_seconds = (
            0 if is_running_code else self._background_cpu_seconds + max(0, cpu_seconds - self._cpu_seconds)
        )
        self._cpu_seconds = cpu_seconds
        if self._background_cpu_seconds > max(self._settings.seconds, 1):
            return "code kept running after its call was over"
        limit = self._settings.memory_mb * MB
        rss_by_pid = {pid: int(fields[21]) * os.sysconf("SC_PAGE_SIZE") for pid, fields in stats_by_pid.items()}
        # RSS is cheap to read, but counts a shared page once per process, so PSS must confirm it.
        if (
            sum(rss_by_pid.values()) > limit
            and sum(_read_pss_bytes(pid) or size for pid, size in rss_by_pid.items()) > limit
        ):
            return f"its processes together used more than {self._settings.memory_mb} MB of memory"
        return None


def _iter_process_tree(pid: int) -> Iterator[tuple[int, list[bytes]]]:
    """Yields `pid` and its descendants, each with the fields of its `stat` file that follow the command name."""
    pending_pids = [pid]
    while pending_pids:
        pid = pending_pids.pop()
        with suppress(OSError):  # The process has just exited.
            yield pid, Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(OSError):
                    pending_pids += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_bytes().split())


def _read_pss_bytes(pid: int) -> int | None:
    """Returns the proportional set size of `pid`, which divides each shared page among the processes that map it."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/smaps_rollup").read_bytes().split(b"\nPss:")[1].split()[0]) * 1024
    return None
