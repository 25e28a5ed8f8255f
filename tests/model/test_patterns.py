import random
import re
import subprocess
import sys
import time
import warnings

import pytest

from fp8convert import Fp8ConvertError
from fp8convert.model.patterns import BadRegex, ByNumbers, Patterns, Regexes, check_patterns

NAME = "model.language_model.layers.10.self_attn.q_proj"


@pytest.mark.parametrize(
    "source",
    [
        "(.*)*z",
        "(.|.)+z",
        "(?x)(.*) *z",
        "(?=(.+)+z)",
        ".*" * 12 + "z",
        ".{0,50}" * 12 + "z",
        ".?" * 45 + "z",
        "(?:.|.)" * 45 + "z",
        "a{1000000000}",
        "(" * 40 + "a" + ")+" * 40,
        "((a{999}){999}){999}",
    ],
)
def test_each_way_to_backtrack_without_end_is_stopped_and_named(source):
    with pytest.raises(BadRegex, match="takes far too long") as error:
        Regexes({"before": "(x)*y", "this": source, "after": "(y)*x"})(NAME)
    assert error.value.entry == "this"


def test_a_long_name_makes_a_usual_expression_too_slow():
    matches = Regexes({"usual": ".*a.*a.*z"})
    assert not matches(NAME)
    with pytest.raises(BadRegex, match="takes far too long"):
        matches("a" * 100_000)


@pytest.mark.parametrize("source", ["(", "a{99999999999999999999}", "(" * 5000 + ")" * 5000])
def test_one_that_does_not_compile_is_our_error(source):
    with pytest.raises(BadRegex, match="is no regular expression"):
        Regexes({source: source})


@pytest.mark.parametrize("source", [r"(\w+\.)*q_proj$", r"(?!.*\.1\d\.).*_proj", "(?i)MODEL.*É"])
def test_one_that_only_looks_risky_matches_as_it_would_anywhere(source):
    matches = Regexes({source: source})
    names = [NAME.replace("10", str(layer)) for layer in range(200)] + ["lm_head", "model.\né", ""]
    assert [matches(name) for name in names] == [bool(re.match(source, name)) for name in names]


def test_usual_ones_match():
    usual = ".*mlp.*_proj$", r".*layers\.\d+\..*gate$", ".*(vision|visual|audio).*", ".*[qkv]_proj"
    assert [Regexes({one: one})(NAME) for one in usual] == [False, False, False, True]


def test_what_only_the_regex_package_reads_has_the_meaning_that_it_has_in_re():
    pieces = [
        *"aAe1:. \n#|?*+^${}[]()",
        *("{e}", "{e<=1}", "{1, 2}", "{,2}", "{2}", "[[:alpha:]]", "[:", "[^", "[a--e]", "[a&&e]"),
        *(r"\w", r"\[", r"\\", r"\b", r"\Z", r"\1", r"\N{DIGIT ONE}", "(?:", "(?=", "(?!", "(?i:"),
    ]
    names = ["a", "A", "e", "a1", "aa", "a.e", "a{e}", "{e<=1}", "a{1,2}", ":]", "[", "-", "é", " "]
    choose, compared = random.Random(0), 0
    for _ in range(3000):
        flags = choose.choice(["", "", "(?x)", "(?i)", "(?a)"])
        source = flags + "".join(choose.choices(pieces, k=choose.randint(1, 5)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of sets that a later Python may read otherwise
            try:
                expected = [bool(re.match(source, name)) for name in names]
            except re.error:
                continue
            assert list(map(Regexes({source: source}), names)) == expected, source
        compared += 1
    assert compared > 1000


def test_one_that_is_a_little_slow_on_each_of_many_names_is_refused_soon():
    matches, start = Regexes({"slow": ".*.*.*.*9z"}), time.process_time()
    assert not matches(NAME)
    with pytest.raises(BadRegex, match="takes far too long"):
        any(matches(f"model.layers.{n}.mlp.experts.up_proj") for n in range(150_000))
    assert time.process_time() - start < 5


def test_globs_do_not_import_the_regex_package():
    code = "from fp8convert.model.patterns import *; Patterns(['a.*'])('a.b'); import sys; "
    subprocess.run([sys.executable, "-c", code + "assert 'regex' not in sys.modules"], check=True)


def test_a_glob_with_thousands_of_stars_or_choices_is_answered():
    assert not Patterns(["*l" * 2000, "{a,b}" * 1100, "{" + "," * 100_000])(NAME)


@pytest.mark.parametrize(
    "pattern", ["re:.*mlp.gate$", "re:.*gate", "re:mlp", "re:(?!.*proj$)", r"re:.*\.[0-4]\..*up"]
)
def test_an_expression_matches_the_modules_that_it_does_in_compressed_tensors(pattern):
    from compressed_tensors.utils.match import match_name

    parts = "mlp.gate", "mlp.gate_proj", "mlp.experts.7.up_proj", "mlp.experts.3.up_proj"
    for module in (f"model.layers.{layer}.{part}" for layer in (1, 10) for part in parts):
        for name in f"{module}.weight", f"{module}.bias":
            assert Patterns([pattern, "lm_head"])(name) == match_name(module, pattern)


@pytest.mark.parametrize("index", [r"(1\d|007|200)", r"\d\d"])
def test_experts_that_differ_only_in_their_digits_get_their_own_answers(index):
    source = rf"(\w+\.)+experts\.{index}\."
    names = [f"model.experts.{index}.w1" for index in (*range(256), "007", "\u0661\u0660")]
    assert list(map(Regexes({"x": source}), names)) == [bool(re.match(source, n)) for n in names]


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [
        (r"re:.*q_proj\.weight", f"such as {NAME}, which has no .weight"),
        (".*q_proj$", "put re: before it"),
        ("re:(.*)*z", "takes far too long"),
        ("re:(", "is no regular expression"),
    ],
)
def test_a_bad_pattern_gets_advice(pattern, advice):
    with pytest.raises(Fp8ConvertError, match=advice):
        check_patterns("--keep", [pattern], [f"{NAME}.weight"], "tensor")


MODULES = [f"model.layers.{i}.mlp.experts.{e}.up_proj" for i in range(13) for e in range(13)]


@pytest.mark.parametrize(
    "form",
    [
        "layers.{0}.mlp.experts.{1}",
        "^model.layers.{0}*.mlp.experts.*{1}.up_proj",
        "layers.[{0}7].mlp.experts.{{{1},5}}",
        r"re:model\.layers\.{0}\.mlp\.experts\.{1}\.(up|w3)",
        "re:.*{0}.mlp.experts.{1}",
        r"re:.*\.1?{0}\..*\.[4-6]{{0,1}}{1}\.",
        r"re:.*layers\.{0}\.x|.*experts\.{1}\.",
    ],
)
def test_a_long_list_matches_what_its_entries_match(form):
    patterns = [form.format(layer, expert) for layer in range(2, 13) for expert in (1, 3, 12)]
    each = [Patterns([pattern]) for pattern in patterns]
    expected = [name for name in MODULES if any(matches(name) for matches in each)]
    assert list(filter(Patterns(patterns), MODULES)) == expected
    assert 0 < len(expected) < len(MODULES)


def test_a_name_is_tried_against_few_entries_of_a_long_list():
    names = [f"layers.{layer}.experts.{expert}.w1" for layer in range(60) for expert in range(200)]
    index = ByNumbers((name, name) for name in names)
    assert names[-1] in index.candidates(names[-1])
    assert len(index.candidates(names[-1])) < 50
