"""Runs `shim import --from` against a `LegacyService`, with a fake of azure-identity."""

import re
import sys
import time
import types

from tests.support.commands import run_shim_command


class FakeIdentity:
    """Replaces the module `azure.identity`. Its credential returns entra-1, entra-2 and so on, without any request."""

    def __init__(self, monkeypatch):
        self.scopes, self.lifetime = [], 3600
        monkeypatch.setitem(sys.modules, "azure.identity", types.SimpleNamespace(DefaultAzureCredential=lambda: self))

    def get_token(self, scope):
        self.scopes.append(scope)
        return types.SimpleNamespace(token=f"entra-{len(self.scopes)}", expires_on=time.time() + self.lifetime)


def run_rescue_command(project, *arguments):
    """Returns the exit status and the output. `arguments` defaults to `--all`."""
    return run_shim_command("import", "--from", project.url, *(arguments or ["--all"]))


def rescue_project(project, *arguments):
    """Returns the output of a rescue that must succeed."""
    status, output = run_rescue_command(project, *arguments)
    assert status == 0, output
    return output


def parse_status_row(output, kind):
    """Returns the counts for `kind`: on the service, stored, deleted in the store, rollout copies, missing."""
    return [int(number) for number in re.search(rf"^{kind} +([\d ]+)$", output, re.MULTILINE)[1].split()]


def list_remark_ids(output, heading):
    """Returns the id in each line of `output` that starts with `heading`, such as "Missing"."""
    return re.findall(rf"^{heading}: (?:vector store|\w+) ([\w-]+)", output, re.MULTILINE)
