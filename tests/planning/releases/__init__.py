"""Official FP8 releases as names and shapes: the bf16 twin's tensors, and which have scales in FP8.

Each file's `evidence` says where its rows come from. `headers` is a public dump of the release's
shard headers; `claimed` is others' notes on the release. A brace holds choices and ranges.
"""

import json
import re
from itertools import product
from pathlib import Path

RELEASES = {
    path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("*.json"))
}


def _choices(braced):
    for item in braced.split(","):
        first, is_range, last = item.partition("..")
        yield from map(str, range(int(first), int(last) + 1)) if is_range else [item]


def tensors_of(release):
    """Each tensor's name, shape, dtype, and whether the release quantizes it."""
    for pattern, *facts in RELEASES[release]["tensors"]:
        parts = re.split(r"\{(.*?)\}", pattern)
        for name in product(*(_choices(part) if i % 2 else [part] for i, part in enumerate(parts))):
            yield "".join(name), *facts
