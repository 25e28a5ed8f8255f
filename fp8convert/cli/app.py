"""The commands and their flags. Each calls the function of its name, and shows the result."""

from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer

import fp8convert
from fp8convert.cli import output
from fp8convert.cli.usage import Command, Commands, completer

app = typer.Typer(cls=Commands, no_args_is_help=True, pretty_exceptions_enable=False)


@dataclass(frozen=True)
class Flag:
    metavar: str | None  # None for a switch
    help: str
    group: str | None = None  # without one, it leads the help
    kind: Any = str
    default: Any = None  # `...` if it must be given
    is_argument: bool = False


Flags = dict[str, Flag]  # by the name of the function's parameter


@dataclass(frozen=True)
class Subcommand:
    group: str
    help: str
    flags: Flags


_PLACES = "A folder, a .safetensors file, or a Hub id with optional @revision."
_BYTES, _WHICH, _FILES = "Arithmetic and format", "Which tensors", "Output"
_CACHE, _LIKE, _HUB = "Calibration and static scales", "Following a release", "Publishing"
_RUN, _MANY, _REPORTS, _LIMITS = "Running", "Several machines", "Reports", "Thresholds"
_READ, _CHECKED, _INPUTS = "Reading the source", "What is checked", "What the model runs on"
_FOR_A_SIZE, _SERVED, _QUICK = "The best mix for a size", "As it is served", "A quick check"
_ASKING, _SCRIPTS = "Asking your own engine", "For scripts"


def _argument(metavar: str, help: str) -> Flag:
    return Flag(metavar, help, default=..., is_argument=True)


def _value(
    metavar: str,
    help: str,
    group: str | None = None,
    shown: str | None = None,
    *,
    kind: Any = str,
    default: Any = None,
) -> Flag:
    if usual := shown or (default is not ... and default):  # typer's own note has double brackets
        help += f" Default: {usual}."
    return Flag(metavar, help, group, kind, default)


def _switch(help: str, group: str | None = None) -> Flag:
    return Flag(None, help, group, bool, False)


def _leading(names: str, flags: Flags) -> Flags:
    """Take the flags that most people need out of their groups, and put them first."""
    first = {name: replace(flags[name], group=None) for name in names.split()}
    return first | {name: flag for name, flag in flags.items() if name not in first}


def _text(tokens: int, group: str = _INPUTS) -> Flags:
    return {
        "text": _value("FILE", "A text, or JSON Lines of chats.", group, "a built-in text"),
        "max_tokens": _value("N", "Use at most this many tokens.", group, str(tokens), kind=int),
    }


# fmt: off
_RULES = {"rules": _value("FILE", "A JSON file of schemes, and of rules for the family.", _WHICH)}
_ENGINE = {"engine": _value(
    "NAME", "The engine that must load it, such as vllm, sglang, tensorrt-llm or transformers."
)}
_SHARDS = {"max_shard_size": _value(
    "SIZE", "Reshard, to at most this size.", _FILES, "the source's shards"
)}
_LORA = {"lora": _value(
    "ADAPTER", "A PEFT adapter to merge into the source.", _READ, kind=list[str]
)}
_LEAVE_OUT = {"leave_out": _value(
    "GLOB", "Read the source without these files or tensors; repeatable.", _READ, kind=list[str]
)}
_AS_TRAINED = {
    **_LORA,
    "config_from": _value("SRC", "Give the source this model's config and tokenizer.", _READ),
}
_CHOICES = {
    "scheme": _value(
        "NAME", "block, channel, tensor, mxfp8, mxfp4, nvfp4, or a preset such as FP8_DYNAMIC.",
        _BYTES, "block",
    ),
    **_ENGINE,
    "recipe": _value("NAME", "One of `fp8convert recipes`.", _BYTES, "ue8m0"),
    "experts": _value(
        "SCHEME", "For the routed experts. With --scheme bf16, for them alone.", _BYTES, "the same"
    ),
    "block": _value("SIZE", "Such as 128x128. auto takes the largest that fits.", _BYTES, "auto"),
    "scale_dtype": _value("NAME", "fp32, bf16 or e8m0.", _BYTES, "the recipe's"),
    "format": _value("NAME", "fp8, compressed-tensors or modelopt.", _BYTES, "one that loads"),
    "keep": _value(
        "PATTERN", "Do not quantize these. A glob, or re:REGEX; repeatable.", _WHICH, kind=list[str]
    ),
    "ignore": _value("PATTERN", "llm-compressor's name for --keep.", _WHICH, kind=list[str]),
    "quantize": _value("PATTERN", "Quantize these too; repeatable.", _WHICH, kind=list[str]),
    **_RULES,
    **_AS_TRAINED,
    **_LEAVE_OUT,
    "round_to_bf16": _switch("Round fp32 tensors to bf16 first.", _READ),
    "requantize": _switch("Take an FP8 or FP4 source. Options not given follow it.", _READ),
    "like": _value("REF", "Follow this release: tensors, schemes, scales, config.", _LIKE),
    "like_base": _value("SRC", "The bf16 source of REF, to find its recipe from.", _LIKE),
    "restore_mtp": _switch("Copy missing multi-token-prediction layers from REF.", _LIKE),
    "calibrate": _switch("Run the model on a text, for codes with less error. Slow.", _CACHE),
    "activations": _value("KIND", "dynamic, or static with calibrated scales.", _CACHE, "dynamic"),
    "calibration_text": _value(
        "FILE", "A text, or JSON Lines of chats, for --calibrate and static scales.", _CACHE,
        "a built-in text",
    ),
    "kv_cache": _value("KIND", "An FP8 KV cache: static, or dynamic for FastDeploy.", _CACHE),
    "kv_scales": _value("FILE", "A static cache's scales: JSON, or a checkpoint.", _CACHE),
    "kv_text": _value("FILE", "A text to calibrate them on.", _CACHE),
    **_SHARDS,
    "base_model": _value("ID", "The base that the model card names.", _FILES, "a Hub source"),
}
_DOWNLOAD = {"download": _switch("Put a Hub model into the Hub cache; else it is streamed.", _RUN)}
_READING = {
    "threads": _value("N", "At most this many.", _RUN, "all cores", kind=int),
    "max_memory": _value("SIZE", "Memory for the buffers.", _RUN, "128MiB"),
    **_DOWNLOAD,
}
_WRITING = {
    "overwrite": _switch("Replace an earlier conversion in DST."),
    "device": _value("NAME", "auto, cpu, cuda, cuda:0,1 or reference.", _RUN, "auto"),
    **_READING,
}
_SRC = {"src": _argument("SRC", _PLACES)}
_DST = {"dst": _argument("DST", "A new or empty folder.")}
_CHECKPOINT = {"checkpoint": _argument("DIR", "The quantized model: a folder, a file or a Hub id.")}
_SOURCE = {"source": _value("SRC", "The model that the weights were converted from.", _CHECKED)}
_PUBLIC = {"public": _switch("Make a new repo public, or confirm what a public one gets.", _HUB)}
_STRICT = {"strict": _switch("Fail on warnings, and on what was not checked.")}
_CALIBRATED = {"calibrated": _switch(
    "Another tool calibrated the weights: use a looser bound.", _CHECKED
)}
_TP = {"tp": _value("N", "A tensor-parallel size to check.", kind=int)}
_FOR_CI = {
    "junit": _value("FILE", "Write JUnit XML.", _REPORTS),
    "markdown": _value("FILE", "Add Markdown to this file, such as a job's summary.", _REPORTS),
}
_HTML = {"html": _value("FILE", "Write one page with a heat map.", _REPORTS)}
_MODEL_DEVICE = {"device": _value("NAME", "cpu, cuda, cuda:N or auto.", _RUN, "cpu")}
_ACTIVATION_SCALES = {"activation_scales": _value(
    "KIND", "float or ue8m0, as your engine takes them.", _SERVED, "ue8m0 if the config says so"
)}
EVERYWHERE = {
    "json": _switch("Print the result as one JSON document.", _SCRIPTS),
    "quiet": _switch("Print nothing but failures, and --json.", _SCRIPTS),
}

_CHOOSE, _CONVERT, _CHECK, _LOOK_UP = "Choose", "Convert", "Check and publish", "Look up"

COMMANDS = {
    "recommend": Subcommand(_CHOOSE, "Say which format fits your GPU and loses least.", {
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
        **_text(4096, _FOR_A_SIZE),
        **{name: _CHOICES[name] for name in ("keep", "quantize", "rules")},
        **_AS_TRAINED, **_LEAVE_OUT, "round_to_bf16": _CHOICES["round_to_bf16"],
        **_MODEL_DEVICE, **_DOWNLOAD,
    }),
    "plan": Subcommand(
        _CHOOSE, "Say what convert would do, and which engines would load it.",
        _leading("scheme engine tp keep", {**_SRC, **_CHOICES, **_TP}),
    ),
    "sensitivity": Subcommand(
        _CHOOSE, "Find the layers that lose most, to keep them in bf16.",
        _leading("budget write_rules scheme engine text", {
            **_SRC, **_text(4096),
            "budget": _value("SHARE", "Keep this much of the quantizable weights.", default="10%"),
            "write_rules": _value("FILE", "Write the choice, for convert --rules."),
            **_HTML, **_ACTIVATION_SCALES, **_CHOICES, **_MODEL_DEVICE, **_DOWNLOAD,
        }),
    ),
    "convert": Subcommand(
        _CONVERT, "Convert the checkpoint SRC to FP8 or FP4, in the folder DST.",
        _leading("scheme engine calibrate keep dry_run overwrite", {
            **_SRC, **_DST, **_CHOICES,
            "dry_run": _switch("Check the options and DST, show the plan, and write nothing."),
            "upload": _value("REPO", "Publish the output in this Hub repo.", _HUB),
            **_PUBLIC, **_WRITING,
            "rank": _value("R", "This process's rank, from 0.", _MANY, "torchrun's or srun's",
                           default="auto"),
            "world_size": _value("N", "The number of processes that share DST.", _MANY, kind=int),
            "ray": _value("ADDRESS", "Run on this Ray cluster.", _MANY),
        }),
    ),
    "dequantize": Subcommand(_CONVERT, "Convert an FP8 or FP4 checkpoint back to bf16.", {
        **_SRC, **_DST, **_LORA, **_LEAVE_OUT, **_RULES, **_SHARDS, **_WRITING,
    }),
    "verify": Subcommand(
        _CHECK, "Check a quantized checkpoint's files, values and config.",
        _leading("source engine tp strict", {
            **_CHECKPOINT, **_SOURCE, **_ENGINE, **_TP, **_STRICT,
            "load": _value(
                "ENGINE", "Ask the installed transformers or vllm. Reads headers only.", _ASKING
            ),
            "python": _value("PATH", "The Python that has that engine.", _ASKING, "this one"),
            **_CALIBRATED, **_AS_TRAINED, **_RULES, **_READING,
        }),
    ),
    "diff": Subcommand(_CHECK, "Compare two checkpoints, and find the recipe that made one.", {
        "a": _argument("A", _PLACES),
        "b": _argument("B", "Likewise."),
        "level": _value("NAME", "What passes: bytes, values, calibrated, close, or structure for a "
                        "fine-tune.", None, "bytes, or calibrated if a side is"),
        "max_error": _value("SHARE", "Fail if a tensor's relative error is above, say, 5%."),
        **_STRICT, **_SOURCE, **_CALIBRATED,
        "recipe": _value("NAME", "The recipe that must reproduce the quantized side.", _CHECKED),
        "only": _value(
            "PATTERN", "Compare only these. A glob, or re:REGEX.", _QUICK, kind=list[str]
        ),
        "sample": _value("N", "Compare only N tensors, and parts of large ones.", _QUICK, kind=int),
        "seed": _value("N", "Chooses the sample.", _QUICK, kind=int, default=0),
        **_FOR_CI, **_HTML, **_AS_TRAINED, **_RULES, **_READING,
    }),
    "eval": Subcommand(
        _CHECK, "Measure how far a model's predictions lie from its source's.",
        _leading("source gpu text max_kl update_card", {
            **_CHECKPOINT,
            "source": replace(_SOURCE["source"], default=...),
            **_text(8192),
            "media": _value(
                "PATH", "An audio or image file, or a folder; repeatable.", _INPUTS, kind=list[str]
            ),
            "gpu": _value("NAME", "Round all that the engine rounds on this GPU."),
            "engine": _value("NAME", "The engine that serves it.", _SERVED, "vllm"),
            "kv_cache": _switch("Round the KV cache to FP8 too.", _SERVED),
            "activations": Flag(
                None, "Quantize them as the config asks, the default, or leave them out.",
                _SERVED, bool,
            ),
            **_ACTIVATION_SCALES,
            "update_card": _switch("Add the figures to the model's README.md."),
            "max_kl": _value("X", "Fail above this KL divergence.", kind=float),
            "min_top1": _value("X", "Fail below this top-1 agreement.", _LIMITS, kind=float),
            "max_perplexity_ratio": _value(
                "X", "Fail above this ratio to the source's perplexity.", _LIMITS, kind=float
            ),
            "min_cosine": _value("X", "Fail below this cosine of embeddings.", _LIMITS, kind=float),
            "min_agreement": _value(
                "X", "Fail below this agreement of neighbours or of order.", _LIMITS, kind=float
            ),
            "strict": replace(_STRICT["strict"], group=_LIMITS),
            **_FOR_CI, **_AS_TRAINED, **_RULES, **_MODEL_DEVICE, **_DOWNLOAD,
        }),
    ),
    "upload": Subcommand(
        _CHECK, "Verify a model, and publish it on the Hub in one commit.",
        _leading("public dry_run", {
            "folder": _argument("DIR", "The folder with the quantized model."),
            "repo": _argument("REPO", "A Hub id, such as ORG/NAME."),
            **_PUBLIC,
            "dry_run": _switch("Say what would happen, and create nothing."),
            "revision": _value("BRANCH", "Commit to this branch.", _HUB, "main"),
            "create_pr": _switch("Open a pull request.", _HUB),
            "replace": _switch("Replace a model that is not FP8, or leave its side files.", _HUB),
        }),
    ),
    "recipes": Subcommand(_LOOK_UP, "List the recipes: each tool's arithmetic, by its name.", {}),
    "doctor": Subcommand(_LOOK_UP, "Check each back end on this machine, and print versions.", {}),
}
# fmt: on
_WITHOUT_PROGRESS = ("plan", "recipes", "doctor")


def spellings(key: str, flag: Flag) -> list[str]:
    if flag.kind is bool and flag.default is None:  # it is neither on nor off until it is given
        return [f"--{key}/--no-{key}"]
    return [f"--{key.replace('_', '-')}", *(["-q"] if key == "quiet" else [])]


def _parameter(key: str, flag: Flag) -> Parameter:
    declared: dict[str, Any] = {"metavar": flag.metavar, "help": flag.help, "show_default": False}
    if flag.is_argument:
        info = typer.Argument(**declared)
    else:  # unless it is named, a switch also gets a `--no-` form
        values = completer(key) if flag.metavar else None
        info = typer.Option(
            *spellings(key, flag), **declared, rich_help_panel=flag.group, autocompletion=values
        )
    default = Parameter.empty if flag.default is ... else flag.default
    return Parameter(
        key, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[flag.kind, info]
    )


def _only_adapter(adapters: list[str]) -> str:
    """With other flags the last one wins, but two adapters look like a request to stack them."""
    if len(adapters) > 1:
        raise fp8convert.Fp8ConvertError(
            "--lora takes one adapter. Merge the first with `fp8convert dequantize --lora`, and "
            "give that as the source."
        )
    return adapters[0]


def _register(name: str, command: Subcommand) -> None:
    def run(*, json: bool, quiet: bool, **arguments: Any) -> None:
        # A flag that was not given leaves the function its default.
        given = {key: value for key, value in arguments.items() if value is not None}
        progress = {} if name in _WITHOUT_PROGRESS else {"progress": not quiet}
        with output.failures_reported(json):
            if "lora" in given:
                given["lora"] = _only_adapter(given["lora"])
            result = getattr(fp8convert, name)(**given, **progress)
        passed = getattr(result, "ok", True)
        with output.printing():
            if json:
                output.print_json(result)
            elif not (quiet and passed):
                _summarize(name, result, given)
        raise typer.Exit(0 if passed else output.CHECK_FAILED)

    parameters = [_parameter(*item) for item in (command.flags | EVERYWHERE).items()]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    app.command(name, cls=Command, help=command.help, rich_help_panel=command.group)(run)


def _summarize(name: str, result: Any, given: dict[str, Any]) -> None:
    from fp8convert.cli import next_steps, views

    getattr(views, name)(result, **({"tp": given["tp"]} if "tp" in given else {}))
    flags = COMMANDS[name].flags
    typed = {key: value for key, value in given.items() if value != flags[key].default}
    next_steps.print_next_step(name, result, typed)


for _name, _subcommand in COMMANDS.items():
    _register(_name, _subcommand)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fp8convert {fp8convert.__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Print the version."
)


@app.callback()
def main(version: Annotated[bool, _VERSION] = False) -> None:
    """Convert a bf16 checkpoint to FP8 or FP4 for a serving engine.

    Most people need only `fp8convert convert SRC DST`.
    """
