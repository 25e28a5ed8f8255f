import json
import math

import pytest
import torch
from tokenizers.decoders import ByteLevel
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8convert
from fp8convert import Fp8ConvertError
from fp8convert.evaluate.texts import FOR_CALIBRATION, FOR_EVAL, Text, built_in
from fp8convert.evaluate.windows import tokenize
from fp8convert.storage.sources import locate
from tests.evaluate.test_eval import prepared
from tests.models import add_tokenizer

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
CHATS = [
    [{"role": "user", "content": "Why\u2028not?"}, {"role": "assistant", "content": "Because."}],
    [{"role": "user", "content": "A longer chat, so that the first is padded. " * 2}],
]


@pytest.fixture
def parse_text(tmp_path):
    def parse_text(words, label):
        (tmp_path / label).write_text(words)
        return Text(tmp_path / label, label)

    return parse_text


def lines(records, end="\n"):
    return "".join(json.dumps(record, ensure_ascii=False) + end for record in records)


def test_each_chat_goes_through_the_template_and_is_scored_alone(tmp_path):
    arguments = prepared("llama", tmp_path) | {"text": tmp_path / "chats.jsonl"}
    arguments["text"].write_text(lines({"messages": chat} for chat in CHATS))
    with pytest.raises(Fp8ConvertError, match=r"Line 1 of .* has no chat template"):
        fp8convert.eval(**arguments)

    (tmp_path / "src" / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer, losses = add_tokenizer(tmp_path / "src"), []
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "src", dtype=torch.float32)
    for chat in CHATS:
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        losses += [model(ids, labels=ids).loss.item()] * (ids.numel() - 1)
    result = fp8convert.eval(**arguments)
    assert result.tokens == len(losses)
    assert result.source_perplexity == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)


def sharegpt(chat):
    roles = {"user": "human", "assistant": "gpt"}
    return {"conversations": [{"from": roles[m["role"]], "value": m["content"]} for m in chat]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", lines(CHATS)),
        ("a.JSONL", lines(map(sharegpt, CHATS), "\r\n\r\n")),
        ("a.txt", lines({"messages": chat} for chat in CHATS)),
        ("stdin", lines({"id": 7, "messages": chat} for chat in CHATS)),
        ("a.txt", json.dumps([{"id": 7} | sharegpt(chat) for chat in CHATS], indent=2)),
        ("a.jsonl", lines([m | {"role": m["role"].title()} for m in chat] for chat in CHATS)),
        ("a.json", json.dumps([{"messages": chat} for chat in CHATS], indent=2)),
        ("a.jsonl", lines({"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS)),
    ],
)
def test_chats_are_read_as_datasets_store_them(parse_text, name, text):
    assert [chat.messages for chat in parse_text(text, name).parts(0)] == CHATS


@pytest.mark.parametrize(
    ("last", "error"),
    [("{", "not JSON"), ('{"question": "?"}', "not a chat"), ('{"messages": []}', "not a chat")],
)
def test_a_bad_line_is_named(parse_text, last, error):
    with pytest.raises(Fp8ConvertError, match=f"Line 3 of a.jsonl is {error}"):
        parse_text(lines(CHATS) + last, "a.jsonl")


EITHER = (
    "{% for m in messages if m.role in ['system', 'user', 'tool'] %}<{{ m.role }}>BODY{% endfor %}"
)
OF_STRINGS = EITHER.replace("BODY", "{{ m.content }}") + "{{ tools[0].name if tools }}"
OF_PARTS = EITHER.replace("BODY", "{% for part in m.content %}{{ part.text }}{% endfor %}")
PARTS = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "you"}]


def said(content, role="user", **beside):
    return {"messages": [{"role": role, "content": content}], **beside}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    add_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture
def seen(folder, parse_text):
    """What the model sees of a record under a template, and any note."""
    tokenizer = add_tokenizer(folder)

    def seen(template, record):
        (folder / "chat_template.jinja").write_text(template)
        tokens = tokenize(parse_text(json.dumps(record), "a.jsonl"), locate(folder), 200)
        text = ByteLevel().decode(tokenizer.convert_ids_to_tokens(tokens.parts[0]))
        return " | ".join([text, *(note.text for note in tokens.notes)])

    return seen


def test_all_of_a_chat_reaches_the_model_in_the_form_that_its_template_takes(seen):
    assert seen(OF_STRINGS, said(PARTS)) == "<user>Hi\nyou"
    assert seen(OF_PARTS, said(PARTS)) == "<user>Hiyou"
    assert seen(OF_PARTS, said("Hi")) == "<user>Hi"
    assert seen(OF_PARTS, said("7", "observation")) == "<tool>7"
    assert seen(OF_STRINGS, said("Hi", system="Rhyme")) == "<system>Rhyme<user>Hi"
    assert seen(OF_STRINGS, said("Hi", tools='[{"name": "add"}]')) == "<user>Hiadd"
    assert seen(OF_STRINGS, said("Hi", tools="")) == "<user>Hi"
    assert seen(OF_STRINGS, said("Hi \ud83d")) == "<user>Hi \ufffd"


WITH_CALLS = (
    "{% for m in messages %}{{ m.role + ':' + m.content }}{% if 'tool_calls' in m %}"
    "{% for key, value in m.tool_calls[0].function.arguments | items %}({{ key }}={{ value }})"
    "{% endfor %}{% endif %}{{ m.reasoning_content }}{% endfor %}"
    "{{ tools[0].function.name if tools }}{{ mood }}"
)


def called(arguments):
    function = {"name": "add", "arguments": arguments}
    turn = {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}
    return {"messages": [turn]}


def test_openais_logs_are_read_as_vllm_reads_them(seen):
    assert seen(WITH_CALLS, called('{"a": 1}')) == "assistant:(a=1)"
    assert seen(WITH_CALLS, called({"a": 1})) == "assistant:(a=1)"
    older = {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 1}'}}
    record = {"messages": [older], "functions": [{"name": "add"}]}
    assert seen(WITH_CALLS, record) == "assistant:(a=1)add"
    for empty in None, []:
        turn = {"role": "assistant", "content": "2", "tool_calls": empty, "reasoning": "Hm"}
        assert seen(WITH_CALLS, [turn]) == "assistant:2Hm"
    assert seen(WITH_CALLS, said("Hi", chat_template_kwargs={"mood": "!"})) == "user:Hi!"
    assert seen(OF_STRINGS, said("Rhyme", "developer")) == "<system>Rhyme"
    assert seen(OF_PARTS, said(["A", {"type": "input_text", "text": "B"}])) == "<user>AB"


def test_keys_that_no_engine_shows_the_model_are_named(seen):
    assert seen(OF_STRINGS, said("Hi", id=7, answer="42", images=None)) == (
        "<user>Hi | The model does not see these parts of a.jsonl: id, answer."
    )
    assert seen(OF_STRINGS, {"text": "Hi", "url": "a"}).endswith(": url.")
    assert seen(OF_STRINGS, [{"from": "human", "value": "Hi", "weight": 0}]).endswith(": weight.")
    cut = called('{"a": ')
    cut["messages"] += called("")["messages"]
    with pytest.raises(Fp8ConvertError, match='skips "tool_calls"'):
        seen(WITH_CALLS, cut)  # it prints only arguments
    names = WITH_CALLS + "{{ messages[0].tool_calls | length }}"
    assert seen(names, cut).endswith(": arguments that are no JSON object.")


@pytest.mark.parametrize(
    ("template", "record", "error"),
    [
        (OF_STRINGS, said("Hi", "customer"), "skips the role 'customer'"),
        (OF_PARTS, said([{"type": "image", "text": ""}, *PARTS]), "part of the type image"),
        (OF_STRINGS, said([{"type": "thinking"}, *PARTS]), "takes only text"),
        (OF_STRINGS, said("Hi", images=["a.png"]), 'has "images"'),
        (OF_STRINGS, said("Hi", tools="add"), '"tools" is not a list'),
        (OF_PARTS, said("Hi", tools=[{"name": "add"}]), 'skips "tools"'),
        (TEMPLATE, called("{}"), 'skips "tool_calls"'),
        (TEMPLATE, {"system": "Rhyme", "prompt": "A", "completion": "B"}, 'has "system"'),
    ],
)
def test_what_would_be_skipped_or_misprinted_is_refused(seen, template, record, error):
    with pytest.raises(Fp8ConvertError, match=error):
        seen(template, record)


def test_a_long_text_gives_the_tokens_of_its_whole(parse_text, smollm):
    words = next(built_in(FOR_EVAL).pieces()) + " " * 9000 + "and so on, " * 9000
    whole = AutoTokenizer.from_pretrained(smollm)(words)["input_ids"]
    for most in 100, 20_000:
        assert tokenize(parse_text(words, "a.txt"), locate(smollm), most).parts == [whole[:most]]


def test_the_built_in_texts_share_no_sentence():
    ours, theirs = (next(built_in(name).pieces()).split() for name in (FOR_EVAL, FOR_CALIBRATION))
    runs = [{tuple(one[at : at + 8]) for at in range(len(one) - 7)} for one in (ours, theirs)]
    assert not runs[0] & runs[1]
