"""`eval` of models that do not chat, against the same models run whole in transformers."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile
import torch
import transformers
from huggingface_hub import snapshot_download
from markdown_it import MarkdownIt
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.distributions import Bernoulli, Categorical, kl_divergence
from torch.nn.functional import cosine_similarity
from typer.testing import CliRunner

import fp8convert
from fp8convert import Fp8ConvertError, convert, dequantize
from fp8convert.cli.app import app
from fp8convert.commands.eval_limits import destruction
from fp8convert.evaluate import agreement
from fp8convert.evaluate.media import decoded
from fp8convert.evaluate.scoring import with_errors
from tests.models import add_tokenizer, tiny_model

PASSAGES = ["Ice creeps downhill.", "Cats sleep a lot, and purr.", "Snow.", "1 + 1 = 2", "Ja, gut"]
SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
}
LAYERS = {
    f"{half}_{size}": value
    for half in ("encoder", "decoder")
    for size, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 128}.items()
}
SEQ2SEQ = LAYERS | {"vocab_size": 320, "d_model": 128, "init_std": 0.1}
PICTURES = SIZES | {"image_size": 32, "patch_size": 16}


def built(name, **sizes):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes))


def prepared(folder, model, *parts, files=None, **options):
    """Return the arguments for `eval`. `parts` are saved beside the model, and `files` as JSON."""
    model.bfloat16().save_pretrained(folder / "src")
    tokenizer = add_tokenizer(folder / "src")
    tokenizer.pad_token = "!"
    for part in tokenizer, *parts:
        part.save_pretrained(folder / "src")
    for name, content in (files or {}).items():
        (path := folder / "src" / name).parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))
    convert(folder / "src", folder / "fp8", **options)
    return {"checkpoint": folder / "fp8", "source": folder / "src", "activations": False}


def modules(*names):
    return [
        {"type": f"sentence_transformers.models.{name}", "path": f"{at}_{name}" if at else ""}
        for at, name in enumerate(["Transformer", *names])
    ]


def lines(folder, *records):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "a.jsonl"


def passages(folder):
    (folder / "a.txt").write_text("\n".join(PASSAGES))
    return folder / "a.txt"


def whole(folder, model):
    """The source and the dequantized output, in transformers."""
    dequantize(folder / "fp8", folder / "back")
    load = type(model).from_pretrained
    return [load(folder / n, dtype=torch.float32).requires_grad_(False) for n in ("src", "back")]


def tokens(folder, *texts):
    return transformers.AutoTokenizer.from_pretrained(folder / "src")(*texts, return_tensors="pt")


def mean_kl(expected, actual, kind=Categorical):
    sides = (kind(logits=side.double()) for side in (expected, actual))
    return pytest.approx(kl_divergence(*sides).mean().item(), rel=0.02)


def zeroed(arguments, part):
    folder = shutil.copytree(arguments["checkpoint"], arguments["checkpoint"].with_name(part))
    tensors = load_file(folder / "model.safetensors")
    weights = (name for name in tensors if part in name and name.endswith("weight"))
    tensors |= {name: torch.zeros_like(tensors[name]) for name in weights if tensors[name].ndim > 1}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return arguments | {"checkpoint": folder}


def sound(path, seconds=1, rate=16000):
    samples = np.random.default_rng(0).uniform(-1, 1, int(seconds * rate)).astype("float32")
    soundfile.write(path, samples, rate, "FLOAT")
    return samples


def picture(path):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 50, 3), dtype="uint8")
    (image := Image.fromarray(pixels)).save(path)
    return image


def check_activations_count(arguments, result):
    assert fp8convert.eval(**arguments | {"activations": None}).figures() != result.figures()


def test_a_real_embedder_passes_and_fails_with_a_layer_damaged(tmp_path):
    source = snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2",
        revision="1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        allow_patterns=["*.json", "*.txt", "model.safetensors"],
    )
    convert(source, tmp_path / "fp8")
    arguments = {"checkpoint": tmp_path / "fp8", "source": source, "max_tokens": 1000}
    result = fp8convert.eval(**arguments, min_cosine=0.99, min_agreement=0.8, strict=True)
    assert (result.outcome, result.kind, result.kl) == ("Passed", "embedding", None)
    assert 0 < result.cosine_error < 1 - result.cosine
    failure, _ = fp8convert.eval(**zeroed(arguments, "layer.3."), min_cosine=0.99).failures
    assert "cosine" in failure


def test_a_decoder_embeds_with_its_prompts_its_pooling_and_its_dense_module(tmp_path):
    model, dense = tiny_model("qwen3").model, {"linear.weight": torch.randn(16, 384) / 20}
    (tmp_path / "src" / "2_Dense").mkdir(parents=True)
    save_file(dense, tmp_path / "src" / "2_Dense" / "model.safetensors")
    files = {
        "modules.json": modules("Pooling", "Dense", "Normalize"),
        "1_Pooling/config.json": {
            "pooling_mode_mean_tokens": False,
            "pooling_mode_lasttoken": True,
        },
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "config_sentence_transformers.json": {"prompts": {"query": "Q: ", "document": "D: "}},
    }
    arguments = prepared(tmp_path, model, files=files)
    arguments["text"] = lines(tmp_path, {"query": "Why?", "documents": PASSAGES, "id": 3})
    result = fp8convert.eval(**arguments)
    texts = ["Q: Why?", *(f"D: {passage}" for passage in PASSAGES)]
    last = (
        torch.stack([side(**tokens(tmp_path, text))[0][0, -1] for text in texts])
        for side in whole(tmp_path, model)
    )
    cosines = cosine_similarity(*((rows @ dense["linear.weight"].T).tanh() for rows in last))
    assert 1 - result.cosine == pytest.approx(1 - cosines.mean().item(), rel=0.01)
    assert (result.outcome, result.inputs) == ("Measured", 6)
    assert "parts of a.jsonl: id" in result.notes[0]
    check_activations_count(arguments, result)

    save_file({"linear.weight": torch.randn(16, 384)}, tmp_path / "fp8/2_Dense/model.safetensors")
    assert "destroyed" in fp8convert.eval(**arguments).failures[0]


def test_an_embedder_that_takes_messages_gets_its_template(tmp_path):
    files = {"modules.json": modules("Pooling"), "1_Pooling/config.json": {"pooling_mode": "cls"}}
    files["sentence_bert_config.json"] = {"modality_config": {"text": {}, "message": {}}}
    arguments = prepared(tmp_path, built("BertModel", **SIZES), files=files)
    (tmp_path / "src" / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    result = fp8convert.eval(**arguments, text=passages(tmp_path))
    assert result.tokens == sum(len(passage) + 2 for passage in PASSAGES)


def test_neighbours_and_order_count_what_changed_places():
    angles = torch.tensor([0.0, 0.1, 1.0, 1.1]), torch.tensor([0.0, 0.1, 1.0, 0.25])
    figures = agreement.of_embeddings(*(torch.stack([a.cos(), a.sin()], 1) for a in angles))
    assert figures["neighbours"] == figures["top1"] == (0.75, 0.25)
    scores = torch.tensor([[3.0, 2, 1, 5, 4], [2, 3, 1, 5, 4]])
    figures = agreement.of_rankings(*scores, [[0, 1, 2], [3, 4]])
    assert (figures["order"][0], figures["top1"][0]) == (pytest.approx(5 / 6), 0.5)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    model = built("BertForSequenceClassification", **SIZES, num_labels=1)
    return model, prepared(tmp_path_factory.mktemp("reranker"), model)


def test_a_reranker_scores_the_users_pairs_or_makes_its_own(reranker, tmp_path):
    model, arguments = reranker
    folder = arguments["source"].parent
    pairs = [(query, passage) for query in ("Why?", "Who is it?") for passage in PASSAGES]
    text = lines(tmp_path, *({"query": query, "document": passage} for query, passage in pairs))
    result = fp8convert.eval(**arguments, text=text)
    scores = (
        torch.cat([side(**tokens(folder, *pair)).logits for pair in pairs])
        for side in whole(folder, model)
    )
    assert (result.kind, result.inputs, result.kl) == ("reranker", 10, mean_kl(*scores, Bernoulli))
    assert fp8convert.eval(**arguments, text=passages(tmp_path)).inputs == 20
    first = sum(len("Why?" + passage) for passage in PASSAGES)
    cut = fp8convert.eval(**arguments, text=text, max_tokens=first + 40)
    assert (cut.tokens, cut.inputs) == (first + 30, 6)
    assert "each query with one document: 1" in " ".join(cut.notes)
    broken = fp8convert.eval(**zeroed(arguments, "classifier"), text=text)
    assert broken.failures[0].startswith("The agreement of order, 0, is below 0.75, so the model")


def test_a_reranker_without_its_pooler_is_not_run_with_a_random_one(tmp_path):
    model = built("BertForSequenceClassification", **SIZES, num_labels=1)
    model.bert.pooler = None
    with pytest.raises(Fp8ConvertError, match=r"lacks bert\.pooler"):
        fp8convert.eval(**prepared(tmp_path, model), text=passages(tmp_path))


def test_a_decoder_reranks_by_the_logits_of_two_answers(tmp_path):
    model = tiny_model("qwen3")
    files = {
        "modules.json": modules("LogitScore"),
        "1_LogitScore/config.json": {"true_token_id": 7, "false_token_id": 9},
    }
    arguments = prepared(tmp_path, model, files=files)
    template = "{% for m in messages %}{{ 'Q' if m.role == 'query' else 'D' }}{{ m.content }}"
    (tmp_path / "src" / "chat_template.jinja").write_text(template + "{% endfor %}?")
    text = lines(tmp_path, {"query": "Why", "documents": PASSAGES})
    last = (
        torch.stack([side(**tokens(tmp_path, f"QWhyD{p}?")).logits[0, -1] for p in PASSAGES])
        for side in whole(tmp_path, model)
    )
    scores = (logits[:, 7] - logits[:, 9] for logits in last)
    assert fp8convert.eval(**arguments, text=text).kl == mean_kl(*scores, Bernoulli)


@pytest.mark.parametrize(
    ("name", "problem", "distribution"),
    [
        ("BertForSequenceClassification", None, Categorical),
        ("BertForSequenceClassification", "multi_label_classification", Bernoulli),
        ("BertForTokenClassification", None, Categorical),
        ("Qwen2ForSequenceClassification", None, Categorical),  # its config names no padding
    ],
)
def test_a_classifier_is_judged_by_its_labels(tmp_path, name, problem, distribution):
    model = built(name, **SIZES, num_labels=3, problem_type=problem, num_key_value_heads=2)
    result = fp8convert.eval(**prepared(tmp_path, model), text=passages(tmp_path))
    logits = (
        torch.cat([side(**tokens(tmp_path, text)).logits.reshape(-1, 3) for text in PASSAGES])
        for side in whole(tmp_path, model)
    )
    assert (result.kind, result.kl) == ("classifier", mean_kl(*logits, distribution))
    assert result.kl_error > 0


def test_a_classifier_that_only_guesses_is_destroyed_though_its_kl_is_under_1(tmp_path):
    model = built("BertForSequenceClassification", **SIZES)
    model.classifier.weight.data *= 20
    arguments = zeroed(prepared(tmp_path, model), "classifier")
    result = fp8convert.eval(**arguments, text=passages(tmp_path))
    assert (result.kl < 1, "destroyed" in result.failures[0]) == (True, True)


def answer_kl(folder, model, batches, most):
    """Over the source's own answer to each batch of one."""
    sides, logits = whole(folder, model), []
    for batch in batches:
        ids = (
            sides[0].generate(**batch, max_new_tokens=most, return_dict_in_generate=True).sequences
        )
        logits.append([side(**batch, decoder_input_ids=ids[:, :-1]).logits[0] for side in sides])
    return mean_kl(*map(torch.cat, zip(*logits, strict=True)))


def test_an_encoder_decoder_is_scored_on_answers_of_unequal_length(tmp_path):
    model = built("BartForConditionalGeneration", **SEQ2SEQ, pad_token_id=0)
    model.generation_config.eos_token_id = list(range(2, 320, 4))
    model.generation_config.forced_eos_token_id = None
    result = fp8convert.eval(**prepared(tmp_path, model), text=passages(tmp_path))
    batches = [tokens(tmp_path, passage) for passage in PASSAGES]
    assert (result.kind, result.kl) == ("encoder-decoder", answer_kl(tmp_path, model, batches, 64))


def test_speech_is_scored_on_the_sources_transcript_with_the_encoder_run(tmp_path):
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    model = built("WhisperForConditionalGeneration", **SEQ2SEQ, **ids, max_source_positions=50)
    model.generation_config.eos_token_id = 2
    model.generation_config.exponential_decay_length_penalty = (4, 2.0)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    arguments = prepared(tmp_path, model, extractor) | {"media": tmp_path / "a.wav"}
    batch = extractor(sound(tmp_path / "a.wav"), sampling_rate=16000, return_tensors="pt")
    result = fp8convert.eval(**arguments, max_kl=0.05)
    assert (result.outcome, result.kl) == ("Passed", answer_kl(tmp_path, model, [batch], 224))
    assert not fp8convert.eval(**zeroed(arguments, "encoder.layers"), max_kl=0.05).ok
    check_activations_count(arguments, result)


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ctc")
    convolutions = {"conv_dim": (8, 8), "conv_stride": (20, 20), "conv_kernel": (20, 20)}
    model = built("Wav2Vec2ForCTC", **SIZES, **convolutions, num_conv_pos_embeddings=4)
    return model, prepared(folder, model, transformers.Wav2Vec2FeatureExtractor())


def test_a_folder_of_sounds_is_scored_by_frame_and_the_card_names_no_file(ctc, tmp_path):
    model, arguments = ctc
    samples = sound(tmp_path / "private.wav")
    (tmp_path / "words.txt").write_text("a transcript")
    result = fp8convert.eval(**arguments, media=tmp_path, update_card=True)
    batch = transformers.Wav2Vec2FeatureExtractor()(
        samples, sampling_rate=16000, return_tensors="pt"
    )
    logits = (side(**batch).logits[0] for side in whole(arguments["source"].parent, model))
    assert (result.tokens, result.kl) == (40, mean_kl(*logits))
    assert "words.txt" in result.notes[0]
    card = (arguments["checkpoint"] / "README.md").read_text()
    assert "40 predictions for `1 audio file`" in card
    assert ("private" in card, "Perplexity" in card) == (False, False)

    sound(tmp_path / "second.wav")
    result = fp8convert.eval(**arguments, media=tmp_path, max_tokens=40)
    assert (result.inputs, "end at second.wav" in " ".join(result.notes)) == (1, True)


def test_a_long_sound_is_resampled_and_cut_into_clips_that_whisper_takes_whole(tmp_path):
    sound(tmp_path / "a.wav", seconds=63, rate=8000)
    assert [len(clip) for clip in decoded(tmp_path / "a.wav", 16000)] == [21 * 16000] * 3


def test_an_image_classifier_runs_on_the_users_pictures(tmp_path):
    model = built("ViTForImageClassification", **PICTURES)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    batch = processor(picture(tmp_path / "a.png"), return_tensors="pt")
    arguments = prepared(tmp_path, model, processor, quantize="*attention*")
    result = fp8convert.eval(**arguments, media=[tmp_path / "a.png"])
    assert result.kl == mean_kl(*(side(**batch).logits for side in whole(tmp_path, model)))

    (tmp_path / "src" / "preprocessor_config.json").unlink()
    with pytest.raises(Fp8ConvertError, match=r"no preprocessor_config\.json.*--config-from"):
        fp8convert.eval(**arguments, media=tmp_path / "a.png")


def test_pictures_run_a_chat_models_tower_which_a_text_leaves_unchecked(tmp_path):
    model = tiny_model("gemma3")
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.1)
    model.generation_config.exponential_decay_length_penalty = (4, 2.0)
    marks = {"boi_token": "<b>", "eoi_token": "<e>", "image_token": "<i>"}
    add_tokenizer(tmp_path / "words")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tmp_path / "words", extra_special_tokens=marks
    )
    model.config.image_token_id = tokenizer.image_token_id
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size={"height": 64, "width": 64}),
        tokenizer,
        chat_template="<b>{{ messages[0].content[1].text }}",
        image_seq_length=4,
    )
    arguments = prepared(tmp_path, model, processor, quantize="*vision*mlp.fc*") | {"max_kl": 0.05}
    assert "vision_tower" in fp8convert.eval(**arguments, max_tokens=9).unchecked[0]

    image, arguments["media"] = picture(tmp_path / "a.png"), tmp_path / "a.png"
    result = fp8convert.eval(**arguments)
    assert (result.kind, result.outcome) == ("image-text", "Passed")
    sides = whole(tmp_path, model)
    batch = processor(image, "<b>Describe this image.", return_tensors="pt")
    ids, start = sides[0].generate(**batch, max_new_tokens=64), batch["input_ids"].shape[1]
    inputs = {
        "pixel_values": batch["pixel_values"],
        "token_type_ids": ids == tokenizer.image_token_id,
    }
    assert result.kl == mean_kl(*(side(ids, **inputs).logits[0, start - 1 : -1] for side in sides))

    damaged = fp8convert.eval(**zeroed(arguments, "vision"))
    assert (damaged.kl > 2 * result.kl, "vision" in damaged.failures[-1]) == (True, True)
    sound(tmp_path / "a.wav")
    with pytest.raises(Fp8ConvertError, match="has no processor for audio"):
        fp8convert.eval(**arguments | {"media": tmp_path / "a.wav"})


def test_what_does_not_fit_the_kind_is_refused_by_name(reranker, ctc, tmp_path):
    ranks, hears = reranker[1], ctc[1]
    picture(tmp_path / "a.png")
    (tmp_path / "cut.wav").write_bytes(b"RIFF")
    for arguments, options, cause in [
        (ranks, {"min_cosine": 0.9}, "--min-cosine does not apply.*'reranker'.*--min-agreement"),
        (ranks, {"max_perplexity_ratio": 2}, "--max-perplexity-ratio does not apply"),
        (ranks, {"min_agreement": 90}, "--min-agreement between 0 and 1"),
        (ranks, {"media": tmp_path / "a.png"}, "takes text, and --media has image files"),
        (hears, {}, "takes audio files.*--media"),
        (hears, {"media": tmp_path}, "takes audio, and --media has image files"),
        (hears, {"media": tmp_path / "cut.wav"}, "Cannot decode .*cut.wav"),
        (hears, {"media": tmp_path / "absent"}, "absent"),
        (hears, {"media": passages(tmp_path)}, "has no audio or image"),
        (hears, {"media": tmp_path, "text": passages(tmp_path)}, "one at a time"),
    ]:
        with pytest.raises(Fp8ConvertError, match=cause):
            fp8convert.eval(**arguments, **options)
    for record, cause in [
        ([{"role": "user", "content": "Hi"}], "is a chat, and this model does not chat"),
        ({"query": "Why?", "document": "So."}, "no query with two documents"),
        ({"query": "Why?", "documents": [1]}, "Line 1 .* is not a query with documents"),
    ]:
        with pytest.raises(Fp8ConvertError, match=cause):
            fp8convert.eval(**ranks, text=lines(tmp_path, record))


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("BertForQuestionAnswering", {}, "is a BertForQuestionAnswering, which `eval` has no"),
        ("BertModel", {"modules.json": modules("SpladePooling")}, "the module .*SpladePooling"),
        ("BertModel", {"modules.json": [1]}, "is not a list of modules"),
        (
            "BertModel",
            {"modules.json": modules("Pooling"), "1_Pooling/config.json": {"pooling_mode": "odd"}},
            "the pooling odd",
        ),
    ],
)
def test_a_kind_without_a_measure_is_refused_by_name(tmp_path, name, files, cause):
    arguments = prepared(tmp_path, built(name, **SIZES), files=files)
    with pytest.raises(Fp8ConvertError, match=cause):
        fp8convert.eval(**arguments, text=passages(tmp_path))


def test_reports_have_the_figures_and_replace_only_their_own_kind(reranker, tmp_path):
    arguments, junit, summary = reranker[1], tmp_path / "a.xml", tmp_path / "a.md"
    text = passages(tmp_path).rename(tmp_path / "a|b <img src=x>.txt")
    command = ["eval", arguments["checkpoint"], "--source", arguments["source"], "--text", text]
    command += ["--junit", junit, "--markdown", summary, "--json", "--min-agreement", 0.5]
    done = CliRunner().invoke(app, list(map(str, [*command, "--max-kl", 0])))
    result = json.loads(done.stdout)
    assert (done.exit_code, result["kind"], result["perplexity"]) == (1, "reranker", None)
    cases = ElementTree.parse(junit).iter("testcase")
    failed = {case.get("name"): case.find("failure") is not None for case in cases}
    assert failed == {"reranker": True, "KL at most 0": True, "order at least 50%": False}

    assert CliRunner().invoke(app, list(map(str, command))).exit_code == 0
    assert ElementTree.parse(junit).getroot().get("failures") == "0"
    page = MarkdownIt().enable("table").render(summary.read_text())
    for shown in "eval: Failed", "eval: Passed", f"{result['order']:.1%}", "a|b &lt;img src=x&gt;":
        assert shown in page
    for report, cause in (
        ({"junit": summary}, "not an earlier junit"),
        ({"markdown": text}, "input"),
    ):
        with pytest.raises(Fp8ConvertError, match=cause):
            fp8convert.eval(**arguments, text=text, **report)


def test_a_lost_layer_fails_a_reranker_whose_figures_would_pass(tmp_path):
    model = built("BertForSequenceClassification", **SIZES, num_labels=1)
    text = lines(tmp_path, {"query": "Ice?", "documents": PASSAGES})
    damaged = zeroed(prepared(tmp_path, model), "self.value")
    result = fp8convert.eval(**damaged, text=text, max_kl=9, min_agreement=0)
    assert "off the source's" in result.failures[0]


def test_one_query_is_enough_to_show_a_destroyed_order_and_ties_agree_with_nothing():
    figures = agreement.of_rankings(torch.tensor([3.0, 2, 1]), torch.zeros(3), [[0, 1, 2]])
    assert figures["top1"][0] == 0
    assert "order" in next(destruction(with_errors(figures), {"max_kl": 9}, 1))


def test_deep_grey_and_transparent_pictures_keep_their_content(tmp_path):
    Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16)).save(tmp_path / "grey.png")
    ink = np.array([[[0, 0, 0, 255], [0, 0, 0, 127], [0, 0, 0, 0]]], np.uint8)
    Image.fromarray(ink).save(tmp_path / "ink.png")
    for name in "grey.png", "ink.png":
        assert np.asarray(next(decoded(tmp_path / name, None)))[0, :, 0].tolist() == [0, 128, 255]
