"""The disks on which the default store may be created. A host is simulated by a mount table and an environment."""

import json
import stat
import sys

import openai
import pytest

import shim
from shim.store import sqlite_file
from tests.support.app import Chat
from tests.support.commands import run_shim_command

pytestmark = [pytest.mark.sqlite, pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_DATA_HOME")]

DISK, OVERLAY = ("/", "/", "ext4"), ("/", "/", "overlay")
VOLUME = ("/var/lib/docker/volumes/shim-data/_data", "DATA/assistants-shim", "ext4")
DATA_DISK = ("/", "DATA", "ext4")
EMPTY_DIR = ("/var/lib/kubelet/pods/1f/volumes/kubernetes.io~empty-dir/data", "DATA", "xfs")


@pytest.fixture
def host_simulator(monkeypatch, tmp_path):
    """A function that sets the mounts, each (host path, mount point, type), and a variable, and returns the store's
    path.
    """
    data_directory = tmp_path / "my data"
    for variable in ("SHIM_STORE", *sqlite_file._PLATFORMS_WITH_DISKS, *sqlite_file._PLATFORMS_WITHOUT_DISKS):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(data_directory))
    monkeypatch.setattr(sqlite_file, "MOUNT_TABLE", tmp_path / "mountinfo")

    def simulate_host(mounts, variable=None):
        lines = [f"2 1 8:1 {source} {point} rw shared:1 - {kind} none rw\n" for source, point, kind in mounts]
        if lines:
            sqlite_file.MOUNT_TABLE.write_text(
                "".join(lines).replace("DATA", str(data_directory).replace(" ", r"\040"))
            )
        if variable:
            monkeypatch.setenv(variable, "1")
        return data_directory / "assistants-shim/store.db"

    return simulate_host


@pytest.mark.parametrize(
    ("mounts", "variable", "expected_location"),
    [
        ([OVERLAY], None, "container's own layer"),
        ([OVERLAY, ("/", "DATA2", "ext4")], None, "container's own layer"),
        ([DISK, DATA_DISK, ("/", "DATA", "tmpfs")], None, "in memory"),
        ([OVERLAY, EMPTY_DIR], "KUBERNETES_SERVICE_HOST", "emptyDir"),
        ([("/", "/", "9p")], "KUBERNETES_SERVICE_HOST", "Kubernetes"),
        ([DISK], "FLY_APP_NAME", "Fly.io"),
        ([DISK, DATA_DISK], "AWS_LAMBDA_FUNCTION_NAME", "Lambda"),
        ([DISK], "DYNO", "Heroku"),
        ([], "WEBSITE_SITE_NAME", "App Service"),
    ],
)
def test_an_ephemeral_disk_is_rejected(host_simulator, mounts, variable, expected_location):
    file = host_simulator(mounts, variable)
    with pytest.raises(openai.InternalServerError, match=expected_location) as raised:
        shim.OpenAI(api_key="k").beta.threads.create()
    assert f"-v shim-data:{file.parent}" in raised.value.message and "SHIM_STORE=postgresql:" in raised.value.message
    assert not file.parent.parent.exists()


@pytest.mark.parametrize(
    ("mounts", "variable"),
    [
        ([], None),
        ([DISK, ("/", "/run", "tmpfs")], None),
        ([VOLUME, OVERLAY], None),
        ([OVERLAY, EMPTY_DIR, VOLUME], "KUBERNETES_SERVICE_HOST"),
        ([OVERLAY, DATA_DISK], "FLY_APP_NAME"),
        ([OVERLAY, ("/", "DATA", "nfs4")], "K_SERVICE"),
    ],
)
def test_on_a_persistent_disk_the_store_has_owner_only_permissions(host_simulator, mounts, variable):
    directory = host_simulator(mounts, variable).parent
    shim.OpenAI(api_key="k").beta.threads.create()
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [directory, *directory.iterdir()]}
    assert modes == {"assistants-shim": 0o700, "store.db": 0o600, "store.db-wal": 0o600, "store.db-shm": 0o600}


def test_an_explicit_store_is_created_on_any_disk_and_then_opens_as_the_default(host_simulator):
    file = host_simulator([OVERLAY], "DYNO")
    id = Chat(shim.OpenAI(api_key="k", store=f"sqlite:///{file}")).id
    assert shim.OpenAI(api_key="k").beta.threads.retrieve(id).id == id


def test_commands_in_a_container_create_no_default_store(host_simulator, monkeypatch):
    file = host_simulator([OVERLAY])
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    monkeypatch.setattr("shim.cli.demo._build_delayed_text", str)
    monkeypatch.setattr("shim.cli.check.report._list_active_backends", lambda settings: [])
    assert [run_shim_command(name)[0] for name in ("demo", "status", "migrate", "serve")] == [0, 0, 1, 1]
    status, output = run_shim_command("check", "--json")
    finding = json.loads(output)["findings"][1]
    assert (status, finding["status"]) == (1, "problem") and "container's own layer" in finding["detail"]
    assert not file.parent.exists()
