from contextlib import ExitStack
from functools import cache

import pytest

from tests.serving.engine import started, why_not


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """An engine takes a minute to import, so one worker gets all of its tests."""
    for item in items:
        if engine := getattr(item, "callspec", None) and item.callspec.params.get("engine"):
            item.add_marker(pytest.mark.xdist_group(engine))


@pytest.fixture(scope="session")
def _start(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(started(name, tmp_path_factory.mktemp(name))))


@pytest.fixture
def ask(engine, _start):
    if reason := why_not(engine):
        pytest.skip(reason)
    return _start(engine)
