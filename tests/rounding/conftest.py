from functools import cache

import pytest

from fp8convert.evaluate.texts import FOR_ROUNDING, built_in
from fp8convert.rounding import calibrate
from tests.models import add_tokenizer, tiny_model

GENERAL_TOKENS = 256


@pytest.fixture(autouse=True)
def _short_check(monkeypatch):
    monkeypatch.setattr(calibrate, "_GENERAL_TOKENS", GENERAL_TOKENS)


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Gives the folder of a family's tiny model, with one token for each byte."""

    @cache
    def saved(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(family).save_pretrained(folder)
        add_tokenizer(folder)
        return folder

    return saved


@pytest.fixture(scope="session")
def words():
    return next(built_in(FOR_ROUNDING).pieces())


@pytest.fixture(scope="session")
def calibrated(tmp_path_factory, words):
    """The options of a short calibration, with a full window and a part of one."""
    path = tmp_path_factory.mktemp("private-folder") / "private-name.txt"
    path.write_text(words[:700])
    return {"calibrate": True, "calibration_text": path}
