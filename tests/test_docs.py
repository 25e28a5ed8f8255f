"""The docs' examples work: `sh` blocks and `python` blocks run, and `bash` ones have real flags."""

import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

from fp8convert import convert
from fp8convert.cli.app import app
from fp8convert.model.rules import check_rules
from fp8convert.quant.recipes import FP4_RECIPES, RECIPES
from tests import golden
from tests.cli.process import run
from tests.lora.training import save_adapter, train
from tests.models import add_tokenizer, tiny_model
from tests.storage.hub.loopback import serving

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
COMMANDS = typer.main.get_command(app).commands
FLAGS = {
    name: {flag for one in command.params for flag in one.opts}
    for name, command in COMMANDS.items()
}


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE
    )


def commands(page, language):
    for line in "".join(blocks(page, language)).splitlines():
        if "fp8convert" in (words := shlex.split(line, comments=True)):
            yield words[words.index("fp8convert") + 1 :]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_model("llama")
    model.save_pretrained("model", max_shard_size="1MB")
    add_tokenizer("model")
    convert("model", "release", recipe="deepgemm")
    save_adapter(Path(), train(tiny_model("llama")))
    model.model.layers[0].mlp.up_proj.weight.data *= 1.5
    model.save_pretrained("tuned")
    add_tokenizer("tuned")
    tiny_model("qwen3_moe").save_pretrained("moe")
    Path("mix.json").write_text(blocks("fp4.md", "json")[0])
    Path("calibration.txt").write_text("Some text.")
    with serving() as hub:
        hub.add("org/model", Path("model"))
        hub.add(golden.MODEL, Path("model"))
        for words in commands(page, "sh"):
            # The Hub's client reads its settings at import. Other commands save a process's start.
            if words[0] == "upload" or {"org/model", golden.MODEL} & set(words):
                done = run(*words, **hub.environment(tmp_path / "hf"))
                assert done.returncode == 0, (words, done.stdout, done.stderr)
            else:
                result = CliRunner().invoke(app, words, catch_exceptions=False)
                assert result.exit_code == 0, (words, result.output)
    for code in blocks(page, "python"):
        exec(code, {})
    for name, *words in commands(page, "bash"):
        assert {word for word in words if word.startswith("--")} <= FLAGS[name]


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        text = (PAGES[page].parent / (target or page)).read_text()
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall("^#.*", text, re.M)
        ]
        assert not anchor or anchor.replace("-", " ") in [h.replace("-", " ") for h in headings]


def test_every_flag_and_recipe_is_in_the_manual():
    text = "".join(path.read_text() for path in PAGES.values())
    assert not [
        flag for flags in FLAGS.values() for flag in flags if flag[0] == "-" and flag not in text
    ]
    assert not [name for name in RECIPES if f"`{name}`" not in PAGES["recipes.md"].read_text()]
    assert not [name for name in FP4_RECIPES if f"`{name}`" not in PAGES["fp4.md"].read_text()]


def test_the_rules_and_the_workflow_shown_are_well_formed():
    assert check_rules(yaml.safe_load(blocks("models.md", "json")[0]), "the example")
    step = yaml.safe_load(blocks("diff.md", "yaml")[0])["jobs"]["diff"]["steps"][0]
    assert step["with"].keys() <= yaml.safe_load((ROOT / "action.yml").read_text())["inputs"].keys()
