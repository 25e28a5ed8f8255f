"""Write the options of the manual's reference from the commands: `python -m tools.options`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fp8convert.cli.app import COMMANDS, EVERYWHERE, Flag, spellings

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "commands.md"
_GENERATED = re.compile(r"(?<=<!-- python -m tools\.options -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _item(key: str, flag: Flag) -> str:
    usage = " ".join(filter(None, [", ".join(spellings(key, flag)), flag.metavar]))
    return f"- `{usage}`: {flag.help}"


def _paragraphs() -> Iterator[str]:
    """Describe each option under the first command that has it. `convert` has the most."""
    yield "Every command takes these:"
    yield "\n".join(_item(*item) for item in EVERYWHERE.items())
    owners: dict[str, str] = {}
    for name in sorted(COMMANDS, key=lambda name: name != "convert"):
        arguments, required, items, shared = [], [], [], defaultdict(list)
        for key, flag in COMMANDS[name].flags.items():
            if flag.is_argument:
                arguments.append(str(flag.metavar))
                continue
            if flag.default is ...:
                required.append(f"{spellings(key, flag)[0]} {flag.metavar}")
            if (owner := owners.setdefault(_item(key, flag), name)) == name:
                items.append(_item(key, flag))
            else:
                shared[owner].append(f"`{spellings(key, flag)[0]}`")
        items += [f"- As in `{owner}`: {', '.join(flags)}." for owner, flags in shared.items()]
        yield f"### `{' '.join([name, *arguments, *required])}`"
        yield COMMANDS[name].help
        if items:
            yield "\n".join(items)


def current_page() -> str:
    return _GENERATED.sub(lambda _: "\n\n".join(_paragraphs()) + "\n", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
