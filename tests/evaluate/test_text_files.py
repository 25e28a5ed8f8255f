import hashlib
import json
import os
import random
import re
import subprocess
import tracemalloc

import pytest

from fp8convert import Fp8ConvertError
from fp8convert.evaluate import text_files
from fp8convert.evaluate.texts import FOR_CALIBRATION, Text, built_in

TEXT = "Müller said “hello” in the café.\nThen it rained, and everyone went home.\n" * 3
CHINESE = "今天早上下了一场大雨，所以我们没有去公园，而是留在家里看书和做饭。\n" * 2  # noqa: RUF001
KOREAN = "오늘 아침에 비가 많이 와서 우리는 공원에 가지 않고 집에서 책을 읽었습니다.\n" * 2
JAPANESE = "今朝は大雨が降ったので、公園には行かず、家で本を読んでいました。\n" * 2
RUSSIAN = "Сегодня утром шёл сильный дождь, поэтому мы остались дома и читали книги.\n" * 2


@pytest.fixture
def saved(tmp_path):
    def saved(data, name="a.txt"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return saved


def words_of(path):
    return "".join(Text(path).pieces())


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        *((TEXT, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
        (TEXT, "cp1252"),
        ("It rained. " * 30_000 + TEXT, "cp1252"),
        (CHINESE, "gbk"),
        ("It rained. " * 999 + RUSSIAN + "It rained. " * 999, "cp1251"),
        (KOREAN, "euc-kr"),
        (JAPANESE, "shift_jis"),
        (RUSSIAN, "cp1251"),
    ],
    ids=lambda value: value[:9],
)
def test_text_is_read_as_people_save_it_and_another_encoding_is_named(saved, words, encoding):
    for newline in "\n", "\r\n", "\r":
        text = Text(saved(words.replace("\n", newline).encode(encoding)))
        assert "".join(text.pieces()) == words.strip()
        assert len(text.notes) == (not encoding.startswith("utf-8"))


def test_valid_utf_8_is_never_taken_for_anything_else(saved):
    for words in "# coding: cp1252\né", "a ~{<:Ky2;S{#,NpJ)l6HK!#~} b", "x+AGEAYgBj-y", "%PDF-1.4":
        assert words_of(saved(words.encode())) == words


@pytest.mark.parametrize(
    "words",
    [TEXT, CHINESE, next(built_in(FOR_CALIBRATION).pieces()), TEXT * 3000],
    ids=["German", "Chinese", "mixed", "long"],
)
def test_a_stray_byte_in_utf_8_is_refused_with_a_command_that_drops_it(saved, words):
    path = saved(words.encode() + b"\xe9 more")
    with pytest.raises(Fp8ConvertError) as refusal:
        Text(path)
    assert f"UTF-8 but for byte {len(words.encode()):,}." in str(refusal.value)
    command = re.search("`(iconv.*)`", str(refusal.value))[1].split()
    mended = subprocess.run([*command, path], capture_output=True).stdout
    assert words_of(saved(mended)) == words + " more"


def test_a_stray_byte_long_before_the_first_character_does_not_choose_the_encoding(saved):
    with pytest.raises(Fp8ConvertError, match="UTF-8 but for byte 3"):
        Text(saved(b"Caf\xe9 " + ("It rained. " * 30_000 + TEXT).encode()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_text_that_is_cut_inside_a_character_is_named(saved, encoding):
    with pytest.raises(Fp8ConvertError, match=r"a\.txt .* cut in the middle of a character"):
        Text(saved(f"{TEXT}é".encode(encoding)[:-1]))


@pytest.mark.parametrize(
    ("data", "error"),
    [
        ("Привет".encode("cp1251")[:2], "uncertain"),
        (random.Random(0).randbytes(999), "not text"),
        (b" \r\n", "is empty"),
        (b"[ ]", "empty list"),
    ],
    ids=["short", "binary", "blank", "list"],
)
def test_what_is_no_text_or_is_uncertain_is_refused(saved, data, error):
    with pytest.raises(Fp8ConvertError, match=error):
        Text(saved(data, "a.json"))


RECORDS = [{"text": f"Entry {at}: \u00e9\n" * at, "ok": True, "n": -1.5e-3} for at in range(1, 30)]


@pytest.mark.parametrize(
    "words",
    ["\n\n".join(map(json.dumps, RECORDS)), json.dumps(RECORDS), json.dumps(RECORDS, indent=1)],
    ids=["lines", "list", "indented"],
)
def test_pieces_give_the_digest_and_the_records_of_the_whole(saved, monkeypatch, words):
    path = saved(f" \n{' ' * 99}{words}{' ' * 99}\n".replace("\n", "\r\n").encode(), "a.json")
    for size in 7, 64:
        monkeypatch.setattr(text_files, "_PIECE", size)
        text = Text(path)
        assert text.digest == hashlib.sha256(words.encode()).hexdigest()[:16]
        assert [part.text for part in text.parts(0)] == [record["text"] for record in RECORDS]


def test_a_pipe_is_read_once():
    reader, writer = os.pipe()
    os.write(writer, TEXT.encode())
    os.close(writer)
    text = Text(f"/dev/fd/{reader}")
    os.close(reader)
    assert next(text.parts(999)).text == TEXT.strip()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
def test_memory_does_not_grow_with_the_file(saved, name):
    record = json.dumps({"text": TEXT})
    forms = {"a.jsonl": f"{record}\n" * 80_000, "a.json": f"[{f'{record},' * 80_000}{record}]"}
    path = saved(forms.get(name, TEXT * 80_000).encode(), name)
    tracemalloc.start()
    try:
        assert next(Text(path).parts(1000)).text.startswith(TEXT)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()
