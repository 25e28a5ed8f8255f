"""The docs' examples work: `sh` blocks and `python` blocks run, and `bash` ones have real flags."""

import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

import fp8convert
from fp8convert import convert
from fp8convert.cli.app import app
from fp8convert.quant.recipes import FP4_RECIPES, RECIPES
from tests import golden
from tests.cli.process import run
from tests.lora.training import save_adapter, train
from tests.models import add_tokenizer, tiny_model
from tests.storage.hub.loopback import serving
from tools import options

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))}
MANUAL = [page for page in PAGES if page not in ("architecture.md", "benchmarks.md")]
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


def has_examples(page):
    return any(blocks(page, language) for language in ("sh", "bash", "python"))


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)))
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
    Path("mix.json").write_text(blocks("commands.md", "json")[0])
    Path("traffic.txt").write_text("Some text.")
    Path("Qwen3-32B").symlink_to("model")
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


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            lines = re.findall("^#.*", path.read_text(), re.M)
            headings = [re.sub(r"[^\w -]", "", line).strip().lower() for line in lines]
            assert anchor in [heading.replace(" ", "-") for heading in headings]


def test_the_manual_has_at_most_13000_words():
    assert sum(len(PAGES[page].read_text().split()) for page in MANUAL) <= 13_000


def test_the_reference_has_todays_options():
    assert options.PAGE.read_text() == options.current_page(), "Run `python -m tools.options`."


def test_every_flag_recipe_and_public_name_is_in_the_reference():
    text = PAGES["commands.md"].read_text()
    named = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))
    assert not {flag for flags in FLAGS.values() for flag in flags if flag[0] == "-"} - named
    assert not [name for name in (*RECIPES, *FP4_RECIPES) if f"`{name}`" not in text]
    text = PAGES["python.md"].read_text()
    public = set(fp8convert.__all__) - {*COMMANDS, "__version__"}
    assert not [name for name in public if not re.search(rf"`{name}[`(]", text)]


def test_the_workflow_shown_has_the_actions_inputs():
    step = yaml.safe_load(blocks("gate-a-release.md", "yaml")[0])["jobs"]["diff"]["steps"][0]
    assert step["with"].keys() <= yaml.safe_load((ROOT / "action.yml").read_text())["inputs"].keys()
