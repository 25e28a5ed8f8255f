"""What `make gpu` runs must work before it meets a card."""

import ast
import re
import subprocess
import sys
from functools import cache

import pytest

from benchmarks import GPU, on_gpu
from benchmarks.measure import INCOMPLETE
from tests.quant.groups import ROOT, environment_with
from tests.test_gpu import figures_on

# What `make gpu-offline` may import. It also needs pip, scikit-build-core, CMake, a C++ compiler,
# pytest-xdist and accelerate.
OFFLINE_PACKAGES = {
    *("cuda", "numpy", "safetensors", "torch", "triton", "typing_extensions"),
    *("huggingface_hub", "jinja2", "psutil", "regex", "tokenizers", "transformers"),
    *("rich", "tqdm", "typer", "yaml"),
    *("hypothesis", "pytest"),
}


def test_each_gpu_benchmark_fills_its_table_at_toy_sizes_on_the_emulator():
    pytest.importorskip("cuda.bindings")
    _, environment = environment_with("triton")
    done = subprocess.run(
        [sys.executable, "-m", "tests.quant.toy_benchmarks", "gpu", "--rounds", "1"],
        env=environment | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    tables = re.findall(r"(?:^\|.*\n)+", done.stdout, re.MULTILINE)
    assert len(tables) == len(GPU)
    for table in tables:
        head, _, *rows = (line.split("|")[1:-1] for line in table.splitlines())
        assert {len(row) for row in rows} == {len(head)}
        assert any(all(cell.strip() for cell in row) for row in rows)


def python(code):
    return [sys.executable, "-c", code]


def verdicts_in(results):
    """Each step's first words in the summary."""
    lines = results.read_text().split("## summary\n")[1].splitlines()[:-1]
    return [re.match(r"\S+ ([a-z ]*[a-z])", line)[1] for line in lines]


def test_the_run_goes_on_past_each_kind_of_failure_and_saves_everything(tmp_path):
    steps = {
        "raises": python("print('half a table'); raise ValueError('the reason')"),
        "killed": ["sh", "-c", "echo last words; kill -9 $$"],
        "hangs": ["sleep", "60"],
        "absent": [tmp_path / "no-such-program"],
        "skips": ["sh", "-c", f"exit {INCOMPLETE}"],
        "works": ["echo", "a whole table"],
    }
    results = tmp_path / "new" / "results.txt"
    assert not on_gpu.run_steps(steps, results, deadline=6)
    for words in "half a table", "the reason", "last words", "no-such-program", "a whole table":
        assert words in results.read_text()
    failed = "failed with"
    assert verdicts_in(results) == [failed, failed, "cut off", failed, "incomplete", "passed"]


def test_steps_that_the_deadline_leaves_no_time_for_are_named_and_fail_the_run(tmp_path):
    steps = {f"hangs-{number}": ["sleep", "60"] for number in range(3)} | {"late": ["true"]}
    assert not on_gpu.run_steps(steps, tmp_path / "results.txt", deadline=0.6)
    assert "late: not run, as the 0.6 s were up" in (tmp_path / "results.txt").read_text()


def test_with_no_card_the_run_fails_before_it_builds_anything(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    steps = on_gpu.all_steps(tmp_path / "site")
    assert not on_gpu.run_steps(steps, results := tmp_path / "results.txt")
    assert "No GPU is usable." in results.read_text()
    assert verdicts_in(results) == ["failed with", *["not run"] * (len(steps) - 1)]


@pytest.mark.parametrize(
    ("card", "chosen", "code"),
    [("true", [], 1), ("true", ["good"], 0), ("false", ["good"], 1), ("true", ["unknown"], 2)],
)
def test_the_exit_code_says_whether_the_card_and_every_chosen_step_passed(
    tmp_path, monkeypatch, card, chosen, code
):
    steps = {"card": [card], "bad": ["false"], "good": ["true"]}
    monkeypatch.setattr(on_gpu, "all_steps", lambda site=None: steps)
    monkeypatch.setattr(sys, "argv", ["on_gpu", str(tmp_path / "results.txt"), *chosen])
    with pytest.raises(SystemExit) as exit:
        on_gpu.main()
    assert exit.value.code == code


def test_a_skipped_test_makes_its_step_incomplete(tmp_path):
    test = tmp_path / "test_skips.py"
    test.write_text("import pytest\n@pytest.mark.skip\ndef test_it(): pass")
    step = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest", test]
    step += ["-p", "xdist.plugin", "-n", "1", "-p", "tests.quant.on_card"]
    assert not on_gpu.run_steps({"skips": step}, tmp_path / "results.txt")
    assert verdicts_in(tmp_path / "results.txt") == ["incomplete"]


def test_each_file_with_gpu_tests_is_in_a_step():
    marked = [p for p in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.gpu", p.read_text())]
    assert set(marked) == {ROOT / file for files in on_gpu.TESTS.values() for file in files}


def imports_of(path):
    """Each name that a file imports, and whether it does so at once."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{alias.name}", node in tree.body) for alias in node.names)


def files_behind(name):
    """The project's files that importing this name runs."""
    parts = name.split(".")
    places = [ROOT.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
    files = [file for p in places for file in (p.with_suffix(".py"), p / "__init__.py")]
    return [file for file in files if file.is_file()]


@cache
def packages_that_may_be_absent():
    """Each that the steps' files import, and whether only a function of the product does."""
    waiting = [ROOT / file for files in on_gpu.TESTS.values() for file in files]
    waiting += [ROOT / f"benchmarks/{name}.py" for name in (*GPU, "card", "on_gpu", "__main__")]
    waiting += [ROOT / "tests/conftest.py", ROOT / "tests/quant/on_card.py"]
    waiting += [ROOT / "fp8convert/__main__.py", *ROOT.glob("fp8convert/commands/*.py")]
    seen, found = set(), {}
    while waiting:
        if (path := waiting.pop()) in seen:
            continue
        seen.add(path)
        in_product = path.is_relative_to(ROOT / "fp8convert")
        for name, at_once in imports_of(path):
            files, package = files_behind(name), name.split(".")[0]
            waiting += files
            if not files and package not in sys.stdlib_module_names | OFFLINE_PACKAGES:
                found[package] = found.get(package, True) and in_product and not at_once
    return found


def test_the_steps_import_only_what_a_gpu_machine_has():
    assert [name for name, lazy in packages_that_may_be_absent().items() if not lazy] == []


def test_what_the_product_imports_late_is_not_needed_either(tmp_path, monkeypatch):
    assert "ray" in packages_that_may_be_absent()
    for package in packages_that_may_be_absent():
        monkeypatch.setitem(sys.modules, package, None)
    assert min(figures_on("cpu", tmp_path)) > 0
