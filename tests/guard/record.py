"""record.txt has a line for each case: its name, and a short digest of each field."""

from pathlib import Path

from tests.guard.observe import UNRECORDED, WORDING, digest

PATH = Path(__file__).with_name("record.txt")


def digests(fields):
    return {
        key: digest("\n".join(lines).encode())[:6]
        for key, lines in fields.items()
        if key not in UNRECORDED
    }


def read():
    record = {}
    for line in PATH.read_text().splitlines():
        name, _, fields = line.partition(" | ")
        record[name] = dict(field.split(":") for field in fields.split())
    return record


def write(record):
    lines = (
        f"{name} | {' '.join(f'{key}:{value}' for key, value in sorted(fields.items()))}\n"
        for name, fields in sorted(record.items())
    )
    PATH.write_text("".join(lines))


def differing(before, after):
    return sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))


def describe(name, keys):
    kind = "wording" if WORDING.issuperset(keys) else "OUTPUT "
    return f"{kind} {name}: {' '.join(keys)}"
