"""Dumps hold every field in full, so that two checkouts can be compared line by line."""

import difflib
import gzip
import json
import re
from collections import defaultdict

from tests.guard.observe import WORDING
from tests.guard.record import differing

_FILE = "cases.jsonl.gz"
_MOST_LINES, _MOST_CASES = 8, 3


def write(folder, observations):
    folder.mkdir(parents=True, exist_ok=True)
    with gzip.open(folder / _FILE, "wt", compresslevel=1) as file:
        for name, fields in observations:
            print(json.dumps([name, fields]), file=file)


def read(folder):
    with gzip.open(folder / _FILE, "rt") as file:
        return dict(map(json.loads, file))


def _outcome(fields):
    return ": ".join([*fields.get("crashed", ()), *fields.get("message", ())]) or "it succeeds"


def _differences(before, after):
    """Yield each field that differs, with its lines that went and came."""
    if {"refused", "crashed"}.intersection(keys := differing(before, after)):
        yield "outcome", [f"- {_outcome(before)}", f"+ {_outcome(after)}"]
        return
    for key in keys:
        old, new = before.get(key, []), after.get(key, [])
        gone, come = [], []
        for kind, *ends in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
            if kind != "equal":
                gone += (f"- {line}" for line in old[slice(*ends[:2])])
                come += (f"+ {line}" for line in new[slice(*ends[2:])])
        yield key, _shortened(gone) + _shortened(come)


def _shortened(lines):
    more = [f"  and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return lines[:_MOST_LINES] + more


def _likeness(lines):
    """Differences are alike if they are the same but for numbers, digests and names of inputs."""
    return frozenset(re.sub(r"\b[0-9a-f]{16}\b|\w+--\w+|\d+", "#", line) for line in lines)


def compare(before, after, only, with_wording):
    """Print the differences in groups, and return whether any is in more than wording."""
    names = [name for name in before if name in after and only in name]
    groups = defaultdict(dict)
    for name in names:
        for key, lines in _differences(before[name], after[name]):
            groups[key, _likeness(lines)][name] = lines
    changed = defaultdict(set)
    order = sorted(groups, key=lambda group: (group[0] in WORDING, group[0], -len(groups[group])))
    for key, likeness in order:
        members = groups[key, likeness]
        changed[key].update(members)
        if with_wording or key not in WORDING:
            print(f"\n### {key}, in {len(members)} cases, such as")
            print(*(f"    {name}" for name in list(members)[:_MOST_CASES]), sep="\n")
            print(*next(iter(members.values())), sep="\n")
    print(f"\n{len(names)} cases are in both.")
    for key, members in changed.items():
        print(f"{'wording' if key in WORDING else 'OUTPUT '} {key}: {len(members)} cases differ")
    return not WORDING.issuperset(changed)
