"""Start the engine's process with a checkpoint's config and headers, and read its answer."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from fp8convert.arguments import PathLike, expand
from fp8convert.engines.load import ANSWER, CHECKPOINT, ENVIRONMENT, HEADERS, Answer
from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.messages import did_you_mean
from fp8convert.storage.documents import CONFIG, MAX_DOCUMENT_BYTES, render_document
from fp8convert.storage.listing import Listing

_ENGINES = ("transformers", "vllm")
_MOST_SECONDS = 1800
# vLLM opens the processor of some multimodal models as it builds them.
_FOR_PROCESSORS = re.compile(
    r"\w*(processor|token|vocab|merges|template)\w*\.(json|jinja|txt|model)"
)


@dataclass(frozen=True)
class Loader:
    engine: str
    python: str

    @classmethod
    def parse(cls, engine: str | None, python: PathLike | None) -> "Loader | None":
        if engine is None:
            if python is not None:
                raise Fp8ConvertError("--python is for --load. Add that, with the engine.")
            return None
        if engine.lower() not in _ENGINES:
            step = f"{did_you_mean(engine, _ENGINES)}Choose {' or '.join(_ENGINES)}"
            raise Fp8ConvertError(f"--load cannot ask '{engine}'. {step}.")
        if not (found := shutil.which(expand(python or sys.executable))):
            raise Fp8ConvertError(
                f"--python {python} is no program. Give the engine's own, as in ENV/bin/python."
            )
        return cls(engine.lower(), str(Path(found).absolute()))

    def ask(self, source: Listing) -> Answer:
        """Run the engine's loader. No Python file is copied, so no checkpoint code can run."""
        with explained(f"ask {self.engine}"), TemporaryDirectory() as scratch:
            (folder := Path(scratch, CHECKPOINT)).mkdir()
            (folder / CONFIG).write_bytes(render_document(source.config))
            for name, size in source.side_files.items():
                if _FOR_PROCESSORS.fullmatch(name) and size <= MAX_DOCUMENT_BYTES:
                    (folder / name).write_bytes(source.files.head(name, size))
            Path(scratch, HEADERS).write_text(json.dumps([t[:3] for t in source.tensors]))
            output = self._run(scratch)
            if not Path(scratch, ANSWER).exists():
                last = output.strip().rpartition("\n")[2][:300]
                raise Fp8ConvertError(
                    f"{self.python} ended with no answer from {self.engine} ({last}). Check that "
                    f"it is Python 3.10 or later, and can import {self.engine}."
                )
            answer = Answer(**json.loads(Path(scratch, ANSWER).read_bytes()))
        if not answer.version:
            raise Fp8ConvertError(
                f"{self.engine} is not installed for {self.python}. Install it, or name the "
                "Python that has it with --python."
            )
        if answer.unable:
            raise Fp8ConvertError(
                f"{self.engine} {answer.version} cannot judge {source.origin.name}: "
                f"{answer.unable}. Try another version of it, or verify without --load."
            )
        return answer

    def _run(self, scratch: str) -> str:
        caches = dict.fromkeys(("TMPDIR", "HF_HOME", "VLLM_CACHE_ROOT"), scratch)
        try:
            return subprocess.run(
                [self.python, Path(__file__).with_name("child.py"), self.engine],
                cwd=scratch,
                env=os.environ | ENVIRONMENT | caches,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=_MOST_SECONDS,
            ).stdout
        except subprocess.TimeoutExpired as error:
            raise Fp8ConvertError(
                f"{self.engine} gave no answer in {_MOST_SECONDS // 60} minutes. Check the sizes "
                "in the config, or verify without --load."
            ) from error
