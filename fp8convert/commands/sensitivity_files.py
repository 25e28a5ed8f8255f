"""The files that `sensitivity` writes: the rules and the page."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from fp8convert.arguments import PathLike, output_path
from fp8convert.commands.options import as_patterns, read_rules
from fp8convert.compare.report_files import check_whole, is_report, write_whole
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.groups import WHY, rules_keeping
from fp8convert.evaluate.heat_map import TITLE, render_html
from fp8convert.evaluate.results import SensitivityResult
from fp8convert.messages import Note, some
from fp8convert.model.rules import OF_THE_OUTPUT
from fp8convert.planning.request import ALL_EXPERTS
from fp8convert.storage.documents import Document, render_document


@dataclass(frozen=True)
class SensitivityFiles:
    rules: PathLike | None
    html: PathLike | None
    own_rules: Document | None  # the user's, which the new file repeats
    inputs: Iterable[object]

    def check(self) -> None:
        check_whole({"write-rules": self.rules, "html": self.html}, self.inputs, self._is_earlier)

    def notes_on(self, rules: Document) -> Iterator[Note]:
        """Name what an earlier file loses, as the user may have edited it."""
        if not (earlier := self.rules and self._earlier(output_path(self.rules))):
            return
        if dropped := [glob for glob in earlier["keep"][WHY] if glob not in rules["keep"][WHY]]:
            yield Note(f"{self.rules} no longer keeps {some(dropped, len(dropped))}.")
        for key in OF_THE_OUTPUT:
            if earlier.get(key) not in (None, rules.get(key)):
                yield Note(f'{self.rules} no longer has "{key}": {json.dumps(earlier[key])}.')

    def write(self, result: SensitivityResult, rules: Document) -> None:
        self.check()  # again, as hours may have passed
        if self.rules:
            write_whole(self.rules, render_document(rules))
        if self.html:
            write_whole(self.html, render_html(result).encode())

    def _is_earlier(self, kind: str, path: Path) -> bool:
        if kind == "html":
            return is_report(kind, path, TITLE)
        return self._earlier(path) is not None

    def _earlier(self, path: Path) -> Document | None:
        """Return an earlier run's file, if the new one would lack nothing that a user added."""
        try:
            found = (path.is_file() and read_rules(path)) or {}
        except Fp8ConvertError:
            return None
        keep, coming = found.get("keep"), rules_keeping((), self.own_rules)
        if not (isinstance(keep, dict) and WHY in keep):
            return None
        others = found.keys() - {"keep", *OF_THE_OUTPUT}
        has_keys = all(coming.get(key) == found[key] for key in others)
        has_kept = all(coming["keep"].get(why) == keep[why] for why in keep.keys() - {WHY})
        has_groups = _patterns(found) <= _patterns(coming) | {
            ALL_EXPERTS,
            *coming.get("quantize", ()),
        }
        return found if has_keys and has_kept and has_groups else None


def _patterns(rules: Document) -> set[str]:
    matches = (as_patterns(group.get("match", ())) for group in rules.get("groups", ()))
    return set(chain(*matches))
