import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fp8convert import convert, plan
from fp8convert.cli.app import app
from tests.checkpoints import contents
from tests.cli.process import run
from tests.lora.training import save_adapter, train
from tests.models import add_tokenizer, tiny_model
from tests.storage.hub.loopback import serving

AWKWARD = "-it's $(a) MODEL;"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model("llama").save_pretrained("model")
    add_tokenizer("model")


def printed(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


def next_command(*words):
    *_, blank, purpose, command = printed(*words).splitlines()
    assert (blank, purpose[-1]) == ("", ":")
    return shlex.split(command)


def follow(command):
    assert command[0] == "fp8convert"
    assert CliRunner().invoke(app, command[1:]).exit_code == 0


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_conversion_ends_with_the_serve_command_of_the_plan(engine):
    (verdict,) = plan("model", engine=engine, block=64).engines
    expected = [f"./{AWKWARD}" if word == "MODEL" else word for word in verdict.command.split()]
    words = "convert", "--engine", engine, "--block", "64", "--", "model", AWKWARD
    assert next_command(*words) == expected


def test_an_engine_that_is_untested_gets_no_serve_command():
    config = json.loads(Path("model/config.json").read_text())
    config |= {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    Path("model/config.json").write_text(json.dumps(config))
    command = next_command("convert", "model", "out")
    assert command == ["fp8convert", "verify", "out", "--source", "model"]
    follow(command)


@pytest.mark.parametrize(
    ("start", "folder"),
    [
        (("plan", "--tp", "2", f"./{AWKWARD}"), f"{AWKWARD}-NVFP4"),
        (("convert", "--dry-run", f"./{AWKWARD}", "out"), "out"),
    ],
)
def test_a_plan_ends_with_the_conversion_that_it_describes(start, folder):
    Path("model").rename(AWKWARD)
    options = "--scheme", "nvfp4", "--keep", r"re:.*\.o_proj$", "--keep", "{up,gate}_proj"
    follow(next_command(*start, *options))
    convert(AWKWARD, "expected", scheme="nvfp4", keep=options[3::2])
    assert contents(Path(folder)) == contents(Path("expected"))


@pytest.mark.parametrize("file", [(), ("--write-rules", "my rules.json")])
def test_a_ranking_ends_with_the_conversion_that_keeps_its_choice(file):
    words = "sensitivity", "model", "--max-tokens", "32", "--budget", "50%", "--keep", "o_proj"
    ranked = json.loads(printed(*words, "--json"))
    follow(next_command(*words, *file))
    convert("model", "expected", keep=["o_proj", *ranked["keep"]])
    assert ranked["keep"]
    weights = (Path(name, "model.safetensors").read_bytes() for name in ("model-FP8", "expected"))
    assert len(set(weights)) == 1


def test_the_checks_lead_on_to_publishing_and_keep_the_adapter():
    save_adapter(Path(), train(tiny_model("llama")))
    convert("model", "out", lora="adapter")
    command = next_command("verify", "out", "--source", "model", "--lora", "adapter")
    assert command == ["fp8convert", "eval", "out", "--source", "model", "--lora", "adapter"]
    published = next_command(*command[1:], "--max-tokens", "32", "--update-card")
    assert published == ["fp8convert", "upload", "out", "ORG/out"]
    assert "fp8convert eval" not in printed("verify", "out", "--source", "model")  # which fails


def test_a_source_on_the_hub_is_converted_into_the_working_folder(tmp_path):
    convert("model", "out")
    with serving() as hub:
        hub.add("org/small", Path("model"))
        environment = hub.environment(tmp_path / "hf")
        planned = run("plan", "org/small@main", **environment).stdout
        tried = run("upload", "out", "org/new", "--public", "--dry-run", **environment).stdout
    assert planned.endswith("\n  fp8convert convert org/small@main small-FP8\n")
    assert tried.endswith("\n  fp8convert upload out org/new --public\n")


def test_no_command_is_offered_for_a_name_that_cannot_be_shown():
    assert printed("convert", "model", "a\nb").splitlines()[-1].startswith("  device")
