import json
import re

import pytest
from typer.testing import CliRunner

from fp8convert import Fp8ConvertError, diff, plan, verify
from fp8convert.cli.app import COMMANDS, app
from fp8convert.cli.usage import values_of


def invoke(line, **environment):
    return CliRunner().invoke(app, line.split(), prog_name="fp8convert", env=environment)


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("convrt a b", "convert"),
        ("quantize a b", "convert"),
        ("--versoin", "--version"),
        ("convert a b --recepie float", "--recipe"),
        ("convert a b --dry_run", "--dry-run"),
        ("diff a b --level byte", "bytes"),
        ("plan a --engine vlm", "vllm"),
        ("plan a --scheme FP8_DYNAMC", "FP8_DYNAMIC"),
        ("plan a --recipe deepgem", "deepgemm"),
    ],
)
def test_a_typo_gets_the_nearest_word_in_one_line(line, meant):
    done = invoke(line)
    assert (done.exit_code, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert f"Did you mean {meant}?" in done.stderr


def test_a_mistake_in_the_command_line_is_json_too():
    assert "DST" in json.loads(invoke("convert a --json").stdout)["error"]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("de", ["dequantize"]),
        ("convert a b --dr", ["--dry-run"]),
        ("convert a b --engine s", ["sglang"]),
        ("plan a --scheme FP8_", ["FP8_BLOCK", "FP8_DYNAMIC"]),
        ("plan a --recipe deepgemm-c", ["deepgemm-cuda"]),
        ("convert a b --rules k", []),  # so the shell offers files
    ],
)
def test_the_shell_completes_commands_flags_and_values(line, offered):
    words = {"COMP_WORDS": f"fp8convert {line}", "COMP_CWORD": str(len(line.split()))}
    assert invoke("", _FP8CONVERT_COMPLETE="complete_bash", **words).stdout.split() == offered


@pytest.mark.parametrize(
    "option", ["activations", "format", "kv_cache", "level", "load", "scale_dtype"]
)
def test_the_values_offered_are_those_that_a_refusal_names(option):
    function = {"level": lambda a, **given: diff(a, a, **given), "load": verify}.get(option, plan)
    with pytest.raises(Fp8ConvertError) as refusal:
        function("model", **{option: "?"})
    assert all(word in str(refusal.value) for word in values_of(option))


def panels(line):
    """Return the first word of each row of the help, by the title of its panel."""
    screen = invoke(f"{line} --help", COLUMNS="80").stdout
    assert "…" not in screen  # rich cuts a word that does not fit
    found = re.findall(r"╭─ (.*?) ─+╮\n(.*?)╰", screen, re.DOTALL)
    return {title: re.findall(r"^│ [* ]{0,3}([a-z-]+) ", rows, re.M) for title, rows in found}


def test_the_help_lists_the_commands_in_the_order_of_use():
    _, *groups = panels("").values()
    assert [group[0] for group in groups] == ["recommend", "convert", "verify", "recipes"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_leads_with_a_few_options(name):
    title, flags = next(panel for panel in panels(name).items() if panel[0] != "Arguments")
    assert (title, flags[-1]) == ("Options", "--help")
    assert len(flags) <= 7
