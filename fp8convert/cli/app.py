"""The commands and their flags. Each calls the function of its name, and shows the result."""

from inspect import Parameter, Signature
from typing import Annotated, Any, get_args

import typer

import fp8convert
from fp8convert.cli import output
from fp8convert.cli.usage import Command, Commands, completer

app = typer.Typer(cls=Commands, no_args_is_help=True, pretty_exceptions_enable=False)

Flag = tuple[Any, Any]  # an annotation for typer, and the default
Flags = dict[str, Flag]  # by the name of the function's parameter

_PLACES = "A folder, a .safetensors file, or a Hub id with optional @revision."
_BYTES, _WHICH, _FILES = "Arithmetic and format", "Which tensors", "Output"
_CACHE = "Activations and KV cache"
_RUN, _MANY, _REPORTS, _LIMITS = "Running", "Several machines", "Reports", "Thresholds"
_TRAINED = "What a trainer wrote"


def _argument(metavar: str, help: str) -> Flag:
    return Annotated[str, typer.Argument(metavar=metavar, help=help, show_default=False)], ...


def _value(
    metavar: str,
    help: str,
    panel: str | None = None,
    shown: str | None = None,
    *,
    kind: Any = str,
    default: Any = None,
) -> Flag:
    if usual := shown or (default is not ... and default):  # typer's own note has double brackets
        help += f" Default: {usual}."
    option = typer.Option(metavar=metavar, help=help, rich_help_panel=panel, show_default=False)
    return Annotated[kind, option], default


def _switch(help: str, panel: str | None = None) -> Flag:
    """Declare an on/off flag. `_command` names it, or typer would add a `--no-` form."""
    return (help, panel), False


def _text(tokens: int) -> Flags:
    return {
        "text": _value("FILE", "A text, or JSON Lines of chats.", None, "a built-in text"),
        "max_tokens": _value("N", "Use at most this many of its tokens.", kind=int, default=tokens),
    }


# fmt: off
_RULES = {"rules": _value("FILE", "Your own rules for the model's family, in JSON.", _WHICH)}
_ENGINE = {"engine": _value(
    "NAME", "The engine that must load it, such as vllm, sglang, tensorrt-llm or transformers."
)}
_SHARDS = {"max_shard_size": _value(
    "SIZE", "Reshard, to at most this size.", _FILES, "the source's shards"
)}
_LORA = {"lora": _value(
    "ADAPTER", "A PEFT adapter to merge into the source.", _TRAINED, kind=list[str]
)}
_LEAVE_OUT = {"leave_out": _value(
    "GLOB", "Read the source without these files or tensors; repeatable.", _TRAINED, kind=list[str]
)}
_AS_TRAINED = {
    **_LORA,
    "config_from": _value("SRC", "Give the source this model's config and tokenizer.", _TRAINED),
}
_CHOICES = {
    "recipe": _value("NAME", "One of `fp8convert recipes`.", _BYTES, "ue8m0"),
    "scheme": _value(
        "NAME", "block, channel, tensor, mxfp8, mxfp4, nvfp4, or a preset such as FP8_DYNAMIC.",
        _BYTES, "block",
    ),
    "experts": _value(
        "SCHEME", "For the routed experts. With --scheme bf16, for them alone.", _BYTES, "the same"
    ),
    "block": _value("SIZE", "Such as 128x128. auto takes the largest that fits.", _BYTES, "auto"),
    "scale_dtype": _value("NAME", "fp32, bf16 or e8m0.", _BYTES, "the recipe's"),
    "format": _value("NAME", "fp8, compressed-tensors or modelopt.", _BYTES, "one that loads"),
    "calibrate": _switch("Run the model on a text, for codes with less error. Slow.", _BYTES),
    "round_to_bf16": _switch("Round fp32 tensors to bf16 first.", _BYTES),
    "requantize": _switch("Take an FP8 or FP4 source. Options not given follow it.", _BYTES),
    **_ENGINE,
    "keep": _value(
        "PATTERN", "Do not quantize these. A glob, or re:REGEX; repeatable.", _WHICH, kind=list[str]
    ),
    "ignore": _value("PATTERN", "llm-compressor's name for --keep.", _WHICH, kind=list[str]),
    "quantize": _value("PATTERN", "Quantize these too. Same syntax.", _WHICH, kind=list[str]),
    **_RULES,
    "like": _value("REF", "Follow this release: tensors, schemes, scales, config.", _WHICH),
    "like_base": _value("SRC", "The bf16 source of REF, to find its recipe from.", _WHICH),
    "restore_mtp": _switch("Copy missing multi-token-prediction layers from REF.", _WHICH),
    "activations": _value("KIND", "dynamic, or static with calibrated scales.", _CACHE, "dynamic"),
    "calibration_text": _value(
        "FILE", "A text, or JSON Lines of chats, for --calibrate and static scales.", _CACHE,
        "a built-in text",
    ),
    "kv_cache": _value("KIND", "An FP8 cache: static, or dynamic for FastDeploy.", _CACHE),
    "kv_scales": _value("FILE", "A static cache's scales: JSON, or a checkpoint.", _CACHE),
    "kv_text": _value("FILE", "A text to calibrate them on.", _CACHE),
    **_SHARDS,
    "base_model": _value("ID", "The base that the model card names.", _FILES, "a Hub source"),
    **_AS_TRAINED,
    **_LEAVE_OUT,
}
_DOWNLOAD = {"download": _switch("Put a Hub model into the Hub cache; else it is streamed.", _RUN)}
_READING = {
    "threads": _value("N", "At most this many.", _RUN, "all cores", kind=int),
    "max_memory": _value("SIZE", "Memory for the buffers.", _RUN, "128MiB"),
    **_DOWNLOAD,
}
_WRITING = {
    "overwrite": _switch("Replace an earlier conversion in DST.", _FILES),
    "device": _value(
        "NAME", "auto, cpu, cuda, cuda:0,1 or reference. Same weights on all.", _RUN, "auto"
    ),
    **_READING,
}
_SRC = {"src": _argument("SRC", _PLACES)}
_DST = {"dst": _argument("DST", "A new or empty folder.")}
_CHECKPOINT = {"checkpoint": _argument("DIR", f"The FP8 model. {_PLACES}")}
_SOURCE = {"source": _value("SRC", "The bf16 or FP8 model that the weights were converted from.")}
_PUBLIC = {"public": _switch("Make a new repo public.", _FILES)}
_STRICT = {"strict": _switch("Fail on warnings, and on what was not checked.")}
_CALIBRATED = {"calibrated": _switch("Another tool calibrated the weights: use a looser bound.")}
_TP = {"tp": _value("N", "A tensor-parallel size to check.", kind=int)}
_FOR_CI = {
    "junit": _value("FILE", "Write JUnit XML.", _REPORTS),
    "markdown": _value("FILE", "Add Markdown to this file, such as a job's summary.", _REPORTS),
}
_MODEL_DEVICE = {"device": _value("NAME", "cpu, cuda, cuda:N or auto.", _RUN, "cpu")}
_ACTIVATION_SCALES = {"activation_scales": _value(
    "KIND", "float or ue8m0, as your engine takes them.", None, "those of the weights"
)}

_FOR_A_SIZE = "The best mix for a size"
_SERVED = "As it is served"

COMMANDS: dict[str, tuple[str, Flags]] = {
    "recommend": ("Say which format fits your GPU and loses least. Reads only headers.", {
        **_SRC,
        "gpu": _value("NAME", "Such as H100 or RTX-4090.", None, "this one, or the common ones"),
        "gpus": _value("N", "How many of them serve the model.", None, "1", kind=int),
        "engine": _value("NAME", "The engine that serves it.", None, "vllm"),
        "size": _value(
            "SIZE", "Run the model, and mix NVFP4, FP8 and bf16 for the least KL in this size.",
            _FOR_A_SIZE,
        ),
        "write_rules": _value("FILE", "Write that mix, for convert --rules.", _FOR_A_SIZE),
        "activations": _value("KIND", "static makes its NVFP4 W4A4.", _FOR_A_SIZE, "dynamic"),
        "text": _value("FILE", "A text, or JSON Lines of chats.", _FOR_A_SIZE, "a built-in text"),
        "max_tokens": _value("N", "Use at most this many tokens.", _FOR_A_SIZE, "4096", kind=int),
        **{name: _CHOICES[name] for name in ("keep", "quantize", "round_to_bf16")},
        **_RULES, **_AS_TRAINED, **_LEAVE_OUT,
        **_MODEL_DEVICE, **_DOWNLOAD,
    }),
    "convert": ("Convert the checkpoint SRC to FP8 or FP4, into the folder DST.", {
        **_SRC, **_DST, **_CHOICES, **_WRITING,
        "dry_run": _switch("Check the options and DST, show the plan, and write nothing.", _FILES),
        "upload": _value("REPO", "Publish the output in this Hub repo.", _FILES),
        **_PUBLIC,
        "rank": _value("R", "This process's rank, from 0.", _MANY, "torchrun's or srun's",
                       default="auto"),
        "world_size": _value("N", "The number of processes that share DST.", _MANY, kind=int),
        "ray": _value("ADDRESS", "Run on this Ray cluster.", _MANY),
    }),
    "plan": ("Say what convert would do, and which engines would load it. Reads no weight.", {
        **_SRC, **_CHOICES, **_TP,
    }),
    "diff": ("Compare two checkpoints. If one is the other's source, find the recipe.", {
        "a": _argument("A", _PLACES),
        "b": _argument("B", _PLACES),
        "level": _value("NAME", "What passes: bytes, values, calibrated, close, or structure for a "
                        "fine-tune.", None, "bytes, or calibrated if a side is"),
        "max_error": _value("SHARE", "Fail if a tensor's relative error is above, say, 5%."),
        **_STRICT, **_SOURCE, **_CALIBRATED, **_AS_TRAINED,
        "recipe": _value("NAME", "The recipe that must reproduce the FP8 side."),
        "only": _value("PATTERN", "Compare only these. A glob, or re:REGEX.", kind=list[str]),
        "sample": _value("N", "Compare only N tensors, and parts of large ones.", kind=int),
        "seed": _value("N", "Chooses the sample.", kind=int, default=0),
        **_RULES,
        **_FOR_CI,
        "html": _value("FILE", "Write one page with a heat map.", _REPORTS),
        **_READING,
    }),
    "verify": ("Check any FP8 checkpoint's files, shapes, scales, codes and config.", {
        **_CHECKPOINT, **_SOURCE, **_CALIBRATED, **_AS_TRAINED, **_ENGINE, **_TP,
        "load": _value("ENGINE", "Ask the installed transformers or vllm. Reads headers only."),
        "python": _value("PATH", "The Python that has that engine.", None, "this one"),
        **_STRICT, **_RULES, **_READING,
    }),
    "dequantize": ("Convert the FP8 or FP4 checkpoint SRC to bf16, into the folder DST.", {
        **_SRC, **_DST, **_LORA, **_LEAVE_OUT, **_RULES, **_SHARDS, **_WRITING,
    }),
    "eval": ("Measure how far an FP8 model's predictions lie from its source's.", {
        **_CHECKPOINT,
        "source": _value("SRC", "The model that it was converted from.", default=...),
        **_AS_TRAINED, **_text(8192),
        "media": _value("PATH", "An audio or image file, or a folder; repeatable.", kind=list[str]),
        "gpu": _value("NAME", "Round all that the engine rounds on this GPU.", _SERVED),
        "engine": _value("NAME", "That engine.", _SERVED, "vllm"),
        "kv_cache": _switch("Round the KV cache to FP8 too.", _SERVED),
        "activations": _switch("Quantize activations as the config asks, on any GPU.", _SERVED),
        **_ACTIVATION_SCALES,
        "update_card": _switch("Add the figures to the model's README.md."),
        "max_kl": _value("X", "Fail above this KL divergence.", _LIMITS, kind=float),
        "min_top1": _value("X", "Fail below this top-1 agreement.", _LIMITS, kind=float),
        "max_perplexity_ratio": _value(
            "X", "Fail above this ratio to the source's perplexity.", _LIMITS, kind=float
        ),
        "min_cosine": _value("X", "Fail below this cosine of embeddings.", _LIMITS, kind=float),
        "min_agreement": _value(
            "X", "Fail below this agreement of neighbours or of order.", _LIMITS, kind=float
        ),
        **_FOR_CI, **_STRICT, **_RULES, **_MODEL_DEVICE, **_DOWNLOAD,
    }),
    "sensitivity": ("Rank the layers by what quantizing them costs, and choose some to keep.", {
        **_SRC, **_text(4096),
        "budget": _value("SHARE", "Keep this much of the quantizable weights.", default="10%"),
        **_ACTIVATION_SCALES,
        "write_rules": _value("FILE", "Write the choice, for convert --rules.", _REPORTS),
        "html": _value("FILE", "Write one page with a heat map.", _REPORTS),
        **_CHOICES, **_MODEL_DEVICE, **_DOWNLOAD,
    }),
    "upload": ("Verify an FP8 model, and publish it on the Hub in one commit.", {
        "folder": _argument("DIR", "The folder with the FP8 model."),
        "repo": _argument("REPO", "A Hub id, such as ORG/NAME."),
        **_PUBLIC,
        "revision": _value("BRANCH", "Commit to this branch.", _FILES, "main"),
        "create_pr": _switch("Open a pull request.", _FILES),
        "replace": _switch("Allow replacing a model that is not FP8.", _FILES),
        "dry_run": _switch("Say what would happen, and create nothing.", _FILES),
    }),
    "recipes": ("List the recipes: each tool's arithmetic, by its name.", {}),
    "doctor": ("List the back ends on this machine, check each one, and print versions.", {}),
}
# fmt: on
_WITHOUT_PROGRESS = ("plan", "recipes", "doctor")
_JSON = typer.Option("--json", help="Print the result as one JSON document.")
_QUIET = typer.Option("--quiet", "-q", help="Print nothing but failures, and --json.")


def _only_adapter(adapters: list[str]) -> str:
    """With other flags the last one wins, but two adapters look like a request to stack them."""
    if len(adapters) > 1:
        raise fp8convert.Fp8ConvertError(
            "--lora takes one adapter. Merge the first with `fp8convert dequantize --lora`, and "
            "give that as the source."
        )
    return adapters[0]


def _command(name: str, help: str, flags: Flags) -> None:
    def run(*, as_json: bool, quiet: bool, **arguments: Any) -> None:
        # A flag that was not given leaves the function its default.
        given = {key: value for key, value in arguments.items() if value is not None}
        if name not in _WITHOUT_PROGRESS:
            given["progress"] = not quiet
        with output.failures_reported(as_json):
            if "lora" in given:
                given["lora"] = _only_adapter(given["lora"])
            result = getattr(fp8convert, name)(**given)
        passed = getattr(result, "ok", True)
        with output.printing():
            if as_json:
                output.print_json(result)
            elif not (quiet and passed):
                from fp8convert.cli import views

                getattr(views, name)(result, **({"tp": given["tp"]} if "tp" in given else {}))
        raise typer.Exit(0 if passed else output.CHECK_FAILED)

    flags |= {"as_json": (Annotated[bool, _JSON], False), "quiet": (Annotated[bool, _QUIET], False)}
    parameters = []
    for key, (kind, default) in flags.items():
        if isinstance(kind, tuple):
            flag, (text, panel) = f"--{key.replace('_', '-')}", kind
            kind = Annotated[bool, typer.Option(flag, help=text, rich_help_panel=panel)]
        else:
            get_args(kind)[1].autocompletion = completer(key)
        default = Parameter.empty if default is ... else default
        parameters.append(Parameter(key, Parameter.KEYWORD_ONLY, default=default, annotation=kind))
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    app.command(name, cls=Command, help=help)(run)


for _name, (_help, _flags) in COMMANDS.items():
    _command(_name, _help, _flags)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fp8convert {fp8convert.__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Print the version."
)


@app.callback()
def main(version: Annotated[bool, _VERSION] = False) -> None:
    """Convert a bf16 checkpoint to block-wise FP8 that serving engines load as it is."""
