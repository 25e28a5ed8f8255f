"""Run by path with an earlier release on the path: make the conversions in a JSON argument.

Each is a source, a destination, options, and a glob for the file at whose rename the
run dies. The reference back end needs no library from that release's build.
"""

import json
import os
import sys
from pathlib import Path

import torch  # noqa: F401 (imported once, for all forks)

import fp8convert


def convert(source, destination, options, dies_at):
    def hook(event, arguments):
        if event == "os.rename" and dies_at and Path(arguments[1]).match(dies_at):
            os._exit(0)

    sys.addaudithook(hook)
    fp8convert.convert(source, destination, device="reference", threads=1, **options)
    assert not dies_at


if __name__ == "__main__":
    assert Path(fp8convert.__file__).is_relative_to(Path.cwd())
    for conversion in json.loads(sys.argv[1]):
        if not os.fork():
            convert(*conversion)
            os._exit(0)
        assert os.wait()[1] == 0, conversion
