"""Writes the facts about families that the package ships, from the installed transformers."""

import json
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import transformers

import fp8convert.model
from fp8convert.storage.trainers.in_memory import RENAMED
from tools.facts import renaming
from tools.facts.configs import facts_of
from tools.facts.layouts import layout_of
from tools.facts.prefixes import prefixes_of
from tools.sweep import tiny

DATA = Path(fp8convert.model.__file__).parent


def probed(family):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    layout = None
    with suppress(Exception):  # some families' defaults build no model
        layout = layout_of(family)
    return facts_of(transformers.CONFIG_MAPPING[family], family), layout


def write(name, table):
    lines = (
        f"{json.dumps(key)}: {json.dumps(table[key], sort_keys=True)}" for key in sorted(table)
    )
    (DATA / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_all(found):
    write("defaults.json", {k: v for facts, _ in found.values() for k, v in facts.items()})
    write("layouts.json", {family: layout for family, (_, layout) in found.items() if layout})


def write_prefixes(families):
    tables = {}
    for family in families:
        with suppress(Exception):
            tables[f"{family} {tiny.CLASSES[family]}"] = prefixes_of(family)
    write("prefixes.json", tables)


def write_renamed():
    families = sorted(filter(renaming.is_renamed, renaming.CLASSES))
    RENAMED.write_text(json.dumps(families, indent=0) + "\n")


if __name__ == "__main__":
    families = sorted(tiny.CLASSES)
    with ProcessPoolExecutor() as pool:
        write_all(dict(zip(families, pool.map(probed, families), strict=True)))
    write_prefixes(families)
    write_renamed()
