"""The files that `sensitivity` writes: the rules and the page."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fp8convert.arguments import PathLike, output_path
from fp8convert.commands.options import read_rules
from fp8convert.compare.report_files import check_whole, is_report, write_whole
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.groups import WHY, rules_keeping
from fp8convert.evaluate.heat_map import TITLE, render_html
from fp8convert.evaluate.results import SensitivityResult
from fp8convert.messages import Note, some
from fp8convert.storage.documents import Document, render_document


@dataclass(frozen=True)
class SensitivityFiles:
    rules: PathLike | None
    html: PathLike | None
    own_rules: Document | None  # the user's, which the new file repeats
    inputs: Iterable[object]

    def check(self) -> None:
        check_whole({"write-rules": self.rules, "html": self.html}, self.inputs, self._is_earlier)

    def notes_on(self, rules: Document) -> list[Note]:
        """Name the patterns that an earlier file loses, as the user may have added one."""
        earlier = self._earlier_choice(output_path(self.rules)) if self.rules else None
        if dropped := [one for one in earlier or () if one not in rules["keep"][WHY]]:
            return [Note(f"{self.rules} no longer keeps {some(dropped, len(dropped))}.")]
        return []

    def write(self, result: SensitivityResult, rules: Document) -> None:
        self.check()  # again, as hours may have passed
        if self.rules:
            write_whole(self.rules, render_document(rules))
        if self.html:
            write_whole(self.html, render_html(result).encode())

    def _is_earlier(self, kind: str, path: Path) -> bool:
        if kind == "html":
            return is_report(kind, path, TITLE)
        return self._earlier_choice(path) is not None

    def _earlier_choice(self, path: Path) -> list[str] | None:
        """Return an earlier run's patterns, if its file has nothing that the new one would lack."""
        try:
            found = (path.is_file() and read_rules(path)) or {}
        except Fp8ConvertError:
            return None
        keep, ours = found.get("keep"), rules_keeping((), self.own_rules)
        if not (isinstance(keep, dict) and WHY in keep):
            return None
        rules = all(ours.get(key) == one for key, one in found.items() if key != "keep")
        kept = all(ours["keep"].get(why) == one for why, one in keep.items() if why != WHY)
        return list(keep[WHY]) if rules and kept else None
