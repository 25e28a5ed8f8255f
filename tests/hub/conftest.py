import json

import pytest

from tests.cli.process import run
from tests.hub.loopback import TOKEN, serving


@pytest.fixture
def hub():
    with serving() as server:
        yield server
    assert not server.requests("TOKEN at storage")


@pytest.fixture
def command(hub, tmp_path):
    """The command's JSON, from a process whose Hub is the loopback one."""

    def run_there(*arguments, **environment):
        done = run(*arguments, "--json", **hub.environment(tmp_path / "hf") | environment)
        for unwanted in TOKEN, "secret", "Traceback":
            assert unwanted not in done.stdout + done.stderr
        return json.loads(done.stdout)

    return run_there
