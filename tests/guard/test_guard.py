import pytest

from tests.guard import record
from tests.guard.families import FAMILIES
from tests.guard.grid import cases
from tests.guard.observe import observe


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return tmp_path_factory.mktemp("guard")


@pytest.mark.parametrize("family", FAMILIES)
def test_users_get_what_is_recorded(family, inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    recorded, changes = record.read(), []
    for case in (case for case in cases() if case.family == family):
        if keys := record.differing(recorded[case.name], record.digests(observe(case))):
            changes.append(record.describe(case.name, keys))
    if changes:
        advice = "`python -m tests.guard --help` says how to see these, and how to accept them."
        pytest.fail("\n".join([advice, *changes]), pytrace=False)


def test_the_record_has_the_cases_of_the_grid_and_no_crash():
    recorded = record.read()
    assert recorded.keys() == {case.name for case in cases()}
    assert [name for name, fields in recorded.items() if "crashed" in fields] == []
