import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import fp8convert
from fp8convert import Fp8ConvertError, convert, dequantize, diff, verify
from fp8convert.evaluate import scoring
from fp8convert.planning.card_entries import Entry, with_entry, without_entries
from tests.checkpoints import contents
from tests.models import add_tokenizer, tiny_model

TEXT = "A short text, of which each byte is one token."
ENTRY = Entry("settings", "weights", "## Quality\n\nKL 1")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    place = tmp_path_factory.mktemp("card")
    tiny_model("llama").save_pretrained(place / "src")
    add_tokenizer(place / "src")
    (place / "src" / "README.md").write_text("---\nlicense: mit\n---\n\nTheir words.\n")
    (place / "text.txt").write_text(TEXT)
    convert(place / "src", place / "fp8")
    return place


@pytest.fixture
def here(original, tmp_path):
    return shutil.copytree(original, tmp_path / "here")


@pytest.fixture
def card(here):
    return here / "fp8" / "README.md"


def update(here, checkpoint=None, text="text.txt", **options):
    checkpoint = checkpoint or here / "fp8"
    options |= {"source": here / "src", "text": here / text, "update_card": True}
    options.setdefault("activations", False)
    return fp8convert.eval(checkpoint, **options)


def rendered(card):
    return MarkdownIt().enable("table").render(ModelCard.load(card).text)


def test_the_card_gets_the_figures_and_the_folder_stays_valid(here, card):
    before, name = card.read_bytes(), "a|b `c` <img src=x>\n# [d](e).txt"
    card.chmod(0o640)
    (here / "text.txt").rename(here / name)
    result = update(here, text=name, max_kl=0.5, min_top1=1, max_perplexity_ratio=0.5)
    page = rendered(card)
    for shown in (
        f"<td>{result.kl:.5f} ± {result.kl_error:.5f} nats</td>",
        f"{result.perplexity:.2f} ± {result.perplexity_error:.2f}",
        "45 tokens of <code>a|b `c` &lt;img src=x&gt;\\n# [d](e).txt</code>",
        result.text_digest,
        "left out",
        "KL at most 0.5: met",
        "perplexity ratio at most 0.5: <strong>not met</strong>",
        "<td><code>src</code></td>",
        fp8convert.__version__,
    ):
        assert shown in page
    assert page.index("Quality") < page.index("Serving")
    assert str(here.parent) not in card.read_text()
    assert (result.card, without_entries(card.read_bytes())) == (str(card), before)
    assert (ModelCard.load(card).data.license, card.stat().st_mode & 0o777) == ("mit", 0o640)

    updated = contents(card.parent)
    assert not convert(here / "src", card.parent).written
    assert contents(card.parent) == updated
    assert not verify(card.parent, source=here / "src").findings
    convert(here / "src", here / "twin")
    assert diff(card.parent, here / "twin", strict=True).ok


def test_the_same_settings_replace_an_entry_and_others_add_one(here, card):
    own = b"\xef\xbb\xbf" + card.read_bytes().replace(b"\n", b"\r\n") + "Mine: é  ".encode()
    card.write_bytes(own)
    update(here)
    update(here, activations=True)
    update(here, max_kl=0.5)
    now = card.read_bytes()
    assert (now.count(b"## Quality"), now.count(b"none were set")) == (2, 1)
    assert now.index(b"KL at most") < now.index(b"with FP8 activations")
    assert now.count(b"\n") == now.count(b"\r\n")
    assert now.startswith(own.partition(b"## Serving")[0])
    assert now.endswith(own.partition(b"## Serving")[2])


@pytest.mark.parametrize("own", ["", "No newline", "---\na: b\n---", "Mac\r", "\ufeffBoth\r\n\n"])
def test_any_card_keeps_its_text_and_gets_one_entry(own):
    once, _ = with_entry(own, ENTRY)
    assert once.startswith(own)
    assert "<h2>Quality</h2>" in MarkdownIt().render(once)
    assert with_entry(once, ENTRY) == (once, [])
    assert with_entry(once.replace("\n", "\r\n"), ENTRY)[0].count("KL 1") == 1


def test_an_entry_that_was_edited_stays():
    edited = with_entry("Words.\n", ENTRY)[0].replace("KL 1", "KL 1, which is good")
    card, notes = with_entry(edited, ENTRY._replace(text="KL 2"))
    assert (card.startswith(edited), "KL 2" in card, "was edited" in notes[0]) == (True,) * 3
    assert "KL 2" not in with_entry(card, ENTRY._replace(text="KL 3"))[0]

    cut = edited.replace("<!-- fp8convert eval: end -->", "My own words.")
    assert with_entry(with_entry(cut, ENTRY)[0], ENTRY)[0].startswith(cut)


def test_the_figures_do_not_outlive_their_weights(here, card):
    update(here)
    measured = card.read_text()
    card.write_text(measured.replace(" in FP8\n", ", my title\n"))  # no longer known as ours
    convert(here / "fp8", here / "again", requantize=True)
    dequantize(here / "fp8", here / "back")
    shutil.copy(card, here / "src")
    convert(here / "src", here / "fp8", overwrite=True, recipe="float")
    for name in "again", "back", "fp8":
        text = (here / name / "README.md").read_text()
        assert ("Their words." in text, "KL divergence" in text) == (True, False)

    card.write_text(measured)
    assert "other weights" in update(here, activations=True).notes[-1]
    assert "weights only" not in card.read_text()


def test_figures_that_cannot_be_removed_get_a_warning(here):
    whole = with_entry("Words.\n", ENTRY)[0]
    for text, warned in (whole, False), (whole.replace("eval: end", ""), True):
        (here / "src" / "README.md").write_text(text)
        assert (
            any("lost a marker" in one for one in fp8convert.plan(here / "src").warnings) == warned
        )


def test_weights_that_are_replaced_during_the_run_get_no_figures(here, card, monkeypatch):
    def score_and_replace(*arguments, score=scoring.score):
        scores = score(*arguments)
        convert(here / "src", here / "fp8", overwrite=True, recipe="float")
        return scores

    monkeypatch.setattr(scoring, "score", score_and_replace)
    with pytest.raises(Fp8ConvertError, match="changed while"):
        update(here)
    assert "Quality" not in card.read_text()


def test_a_card_that_cannot_be_written_is_refused_before_the_work(here, card, monkeypatch):
    def assert_refused(message, checkpoint=None):
        before = contents(here)
        with pytest.raises(Fp8ConvertError, match=message):
            update(here, checkpoint)
        assert contents(here) == before

    monkeypatch.delattr(scoring, "score")
    monkeypatch.delattr("fp8convert.storage.hub.files.open_hub")
    assert_refused("not a local folder", "org/model")
    assert_refused("is one file", next(card.parent.glob("*.safetensors")))
    assert_refused("Hub's cache", shutil.copytree(card.parent, here / "models--a--b/snapshots/c"))
    card.write_text("Saved by PowerShell", encoding="utf-16")
    assert_refused("not UTF-8")
    card.chmod(0o444)
    assert_refused("read-only")
    card.unlink()
    card.symlink_to(here / "src" / "README.md")
    assert_refused("is a link")
