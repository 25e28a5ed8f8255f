"""Folders that earlier releases really made, from the repository's history, open and finish."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fp8convert import Fp8ConvertError, convert, diff, verify
from fp8convert.output.existing import unfinished_choices
from fp8convert.storage.migrations import migrated
from tests.checkpoints import assert_refused, contents, gaussian, read_json, save
from tests.output.sources import clean_output, visible

RELEASES = "29056e8", "e9560e2", "8523a51", "c20aa8d"
HERE = Path(__file__).parent
ALIASES = {"embed_tokens": "wte"}
SECOND_SHARD = "model-00002-*.safetensors"
# The first release that has it, its options, and the file at whose rename it is killed.
CASES = {
    "finished": ("29056e8", {}, None),
    "edited": ("29056e8", {}, None),
    "writing": ("29056e8", {}, SECOND_SHARD),
    "committing": ("29056e8", {}, "committing/config.json"),
    "resharding": ("e9560e2", {"max_shard_size": 400_000}, SECOND_SHARD),
    "rank": ("e9560e2", {"rank": 0, "world_size": 2}, None),
    "resharding rank": ("e9560e2", {"rank": 0, "world_size": 2, "max_shard_size": 400_000}, None),
    "finished spellings": ("e9560e2", {"rules": {"spellings": ALIASES}}, None),
    "writing spellings": ("e9560e2", {"rules": {"spellings": ALIASES}}, SECOND_SHARD),
    "nvfp4": ("8523a51", {"scheme": "nvfp4", "engine": "vllm"}, SECOND_SHARD),
    "requantizing": ("8523a51", {"requantize": True, "block": 64}, SECOND_SHARD),
}


def mixture():
    shapes = {"model.embed_tokens.weight": (64, 128), "model.norm.weight": (128,)}
    for layer in range(2):
        shapes[f"model.layers.{layer}.self_attn.o_proj.weight"] = 128, 128
        for expert in range(12):
            for part in "gate", "up", "down":
                shapes[f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"] = 128, 128
    return {name: gaussian(*shape, seed=at) for at, (name, shape) in enumerate(shapes.items())}


class Made:
    """The folders that one release made."""

    def __init__(self, release, root):
        self.release, self._root = release, root
        self.src = save(root / "src", mixture(), shards=4)
        convert(self.src, root / "fp8", recipe="float")
        command = ["git", "archive", release, "fp8convert"]
        archive = subprocess.run(command, cwd=HERE.parents[1], capture_output=True)
        if archive.returncode:
            pytest.skip(f"this checkout's history lacks {release}")
        subprocess.run(["tar", "x"], input=archive.stdout, cwd=root, check=True)
        conversions = [
            (str(self.source_of(case)), str(root / case), options, dies_at)
            for case, (since, options, dies_at) in CASES.items()
            if RELEASES.index(since) <= RELEASES.index(release)
        ]
        # Without `site`, no editable install redirects the import to this checkout.
        subprocess.run(
            [sys.executable, "-S", HERE / "earlier_release.py", json.dumps(conversions)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(root), *sys.path])},
            cwd=root,
            check=True,
        )

    def source_of(self, case):
        return self._root / "fp8" if case == "requantizing" else self.src

    def __getitem__(self, case):
        return self._root / case


@pytest.fixture(scope="module")
def made_by(tmp_path_factory):
    made = {}

    def made_by(release):
        if release not in made:
            made[release] = Made(release, tmp_path_factory.mktemp(release))
        return made[release]

    return made_by


def releases_with(*cases):
    pairs = [(r, case) for case in cases for r in RELEASES[RELEASES.index(CASES[case][0]) :]]
    return pytest.mark.parametrize(("release", "case"), pairs)


def options_today(case):
    options = {k: v for k, v in CASES[case][1].items() if k not in ("rank", "world_size")}
    return options | ({"rules": {"aliases": ALIASES}} if "rules" in options else {})


@releases_with("finished", "finished spellings")
def test_a_finished_folder_is_checked_and_counts_as_todays_output(made_by, release, case):
    made = made_by(release)
    before = contents(made[case])
    assert verify(made[case], source=made.src).ok
    assert diff(made.src, made[case]).ok
    assert not convert(made.src, made[case], **options_today(case)).written
    assert contents(made[case]) == before
    assert_refused(made.src, made[case], "--recipe was ue8m0", recipe="float")


@releases_with("edited")
def test_overwrite_keeps_only_the_edited_files(made_by, release, case):
    made = made_by(release)
    with (made[case] / "tokenizer.json").open("a") as file:
        file.write("\n")
    convert(made.src, made[case], overwrite=True)
    assert visible(made[case]) == clean_output(made.src)
    assert [path.name for path in made[case].glob(".fp8convert-edited/*/*")] == ["tokenizer.json"]


@releases_with("writing", "committing", "resharding", "writing spellings", "nvfp4", "requantizing")
def test_an_unfinished_folder_ends_as_a_clean_run_does(made_by, release, case):
    made, options = made_by(release), options_today(case)
    choices = unfinished_choices(made[case])
    result = convert(made.source_of(case), made[case], **options)
    assert contents(made[case]) == clean_output(made.source_of(case), **options)
    assert choices == read_json(made[case] / "fp8convert.json")["choices"]
    has_exact_receipts = release in RELEASES[2:]
    assert bool(result.resumed_bytes) == (has_exact_receipts and case != "committing")


@releases_with("rank", "resharding rank")
def test_a_rank_finishes_what_an_earlier_releases_rank_began(made_by, release, case):
    made, options = made_by(release), options_today(case)
    assert convert(made.src, made[case], rank=1, world_size=2, **options).complete
    assert contents(made[case]) == clean_output(made.src, **options)


@pytest.mark.parametrize(
    ("rules", "today"),
    [
        ({"spellings": {"a": "b"}, "aliases": {"c": "d"}}, {"aliases": {"a": "b"}}),
        ({"spellings": {}, "aliases": {"c": "d"}}, {"aliases": {"c": "d"}}),
        ({"spellings": {}, "keep": ["a"]}, {"keep": ["a"]}),
    ],
)
def test_spellings_win_over_aliases_unless_they_are_empty(rules, today):
    stored = {"format_version": 2, "choices": {"rules": rules}}
    assert migrated(stored, "manifest")["choices"] == {"rules": today}


def test_a_later_format_is_refused():
    with pytest.raises(Fp8ConvertError, match="manifest is in format 4, from a newer fp8convert"):
        migrated({"format_version": 4}, "manifest")
