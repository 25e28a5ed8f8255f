import shlex

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from fp8convert import convert, dequantize
from tests.checkpoints import assert_refused, contents, decoder, gaussian, save
from tests.cli.process import run

CARD = """---
license: mit
language: [no, en]
tags: [chat]
base_model: their/base
model-index: [{name: scores of the bf16 model}]
---

# Café

Their words.
"""


def test_a_key_that_is_not_yaml_does_not_lose_the_others(src, dst):
    (src / "README.md").write_text(CARD.replace("[chat]", "[chat"))
    assert any("not valid YAML" in text for text in convert(src, dst).warnings)
    card = ModelCard.load(dst / "README.md")
    assert (card.data.license, card.data.language) == ("mit", ["no", "en"])
    assert "tags: [chat\n" in card.text


def test_a_card_that_is_too_long_is_not_cut(src, dst):
    (src / "README.md").write_text(CARD + "x" * 4_000_000)
    assert_refused(src, dst, "--leave-out README.md")
    assert convert(src, dst, leave_out="README.md").written


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\n")],
)
def test_the_licence_and_tags_are_kept_and_the_base_is_not_inherited(src, dst, encoding, newline):
    (src / "README.md").write_text(CARD, encoding, newline=newline)
    convert(src, dst)
    card = ModelCard.load(dst / "README.md")
    assert card.data.to_dict() == {
        "license": "mit",
        "language": ["no", "en"],
        "tags": ["chat", "fp8"],
    }
    assert card.text.endswith("# Café\n\nTheir words.\n")
    assert str(src.parent) not in card.content


def test_typed_values_keep_their_types_and_text_stays_text(src, dst, tmp_path):
    typed = (
        "library_name: null\nextra_gated_eu_disallowed: true\nextra_gated_heading: 'true'\n"
        "extra_gated_fields:\n  Age: {type: select, required: false, options: [18, 1.5, '7', ~]}\n"
        "  Since: 2024-01-31\n  Other:\n"
    )
    (src / "README.md").write_text(f"---\n{typed}language: no\ntags: [2024, on, null]\n---\n")
    convert(src, dst)
    dequantize(dst, tmp_path / "back")
    for folder, tags in (dst, ["2024", "on", "fp8"]), (tmp_path / "back", ["2024", "on"]):
        metadata = yaml.safe_load((folder / "README.md").read_text().split("---\n")[1])
        assert repr(metadata) == repr(yaml.safe_load(typed) | {"language": "no", "tags": tags})


def test_a_card_cut_inside_a_character_keeps_what_is_whole(src, dst):
    (src / "README.md").write_bytes((CARD + "模型的说明。" * 20).encode()[:-1])
    assert any("cut inside a character" in text for text in convert(src, dst).warnings)
    card = ModelCard.load(dst / "README.md")
    assert card.data.license == "mit"
    assert card.text.count("模型的说明") == 20


def test_a_card_in_another_encoding_keeps_its_metadata_and_gets_a_warning(src, dst):
    (src / "README.md").write_text(CARD, "cp1252")
    assert any("is not Unicode" in text for text in convert(src, dst).warnings)
    assert ModelCard.load(dst / "README.md").data.license == "mit"


def test_a_known_base_makes_it_a_quantized_model_of_that(src, dst):
    convert(src, dst, base_model="org/tuned")
    data = ModelCard.load(dst / "README.md").data
    assert (data.base_model, data.base_model_relation) == ("org/tuned", "quantized")


def test_the_cards_command_reproduces_the_folder(src, tmp_path, dst):
    convert(
        src, dst, recipe="qwen", scheme="channel", keep="layers.[0].*o_proj", max_shard_size="1MB"
    )
    (line,) = (
        line
        for line in (dst / "README.md").read_text().splitlines()
        if line.startswith("fp8convert")
    )
    places = {"SRC": src, "DST": tmp_path / "again"}
    assert run(*(places.get(word, word) for word in shlex.split(line)[1:])).returncode == 0
    assert contents(tmp_path / "again") == contents(dst)


def test_names_from_the_checkpoint_stay_text(tmp_path, dst):
    nasty = "`x` <img src=x> [a](b)\n---\n```\n# h: *y*"
    src = save(tmp_path / nasty, decoder() | {f"{nasty}.weight": gaussian(2, 2)})
    convert(src, dst, keep="*img*")
    card = ModelCard.load(dst / "README.md")
    html = MarkdownIt().render(card.text)
    assert card.data.to_dict() == {"tags": ["fp8"]}
    assert html.count("&lt;img") == 2
    assert not [tag for tag in ("<img", "<a ", "<em>", "<hr") if tag in html]


@pytest.mark.parametrize(
    "front", ["license: [unclosed", "- a list", "tags: {a: b}\nlicense: !!python/name:os.system"]
)
def test_a_card_with_odd_metadata_is_no_error(src, dst, front):
    (src / "README.md").write_text(f"---\n{front}\n---\nTheir words.")
    convert(src, dst)
    assert ModelCard.load(dst / "README.md").text.endswith("Their words.\n")


def test_the_card_is_the_users_to_edit_and_dequantize_takes_ours_out(src, tmp_path, dst):
    (src / "README.md").write_text(CARD, "utf-8")
    convert(src, dst, base_model="org/tuned")
    dequantize(dst, tmp_path / "back")
    back = ModelCard.load(tmp_path / "back" / "README.md")
    assert (back.data.tags, back.data.base_model, back.text.strip()) == (
        ["chat"],
        None,
        "# Café\n\nTheir words.",
    )
    (dst / "README.md").write_text("edited")
    assert not convert(src, dst, base_model="org/tuned").written


def test_a_kept_module_is_listed_whatever_the_words_of_its_reason(src, dst):
    convert(src, dst, rules={"keep": {"its norm is abnormal": ["o_proj"]}})
    assert "`model.layers.*.self_attn.o_proj`" in (dst / "README.md").read_text()
