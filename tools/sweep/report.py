"""The sweep's results as the package's evidence, and as counts for the manual."""

import hashlib
import json
import re

from fp8convert.engines.evidence import DEQUANTIZING, FILE, stored
from fp8convert.model.families import built_in, defaults_of
from tests.serving.engine import ROOT
from tools.sweep.outputs import WAY_BACK

PAGE = ROOT / "docs" / "reference" / "checkpoints.md"
_TABLE = re.compile(r"(?<=\n)\| engine \| types tried .*?\n(?=\n)", re.DOTALL)
_OUTCOMES = "right by default", "right with options", "known wrong", "not buildable in bf16"
# Every output that quantizes over half of their weights is misread by an engine.
REFUSED_BY_DEFAULT = ("ergo", "lara_mini", "zamba")


def digest_of_rules(family):
    general, families = built_in()
    defaults = [(sorted(words), setting) for words, setting in defaults_of(family)]
    return hashlib.sha256(
        json.dumps([general, families.get(family), defaults]).encode()
    ).hexdigest()[:8]


def record_of(value):
    """A setup or a fault, without the fields that have their defaults."""
    defaults = value._field_defaults
    return {key: field for key, field in value._asdict().items() if field != defaults.get(key)}


def update(versions, lanes, unbuilt):
    """Families that were not swept keep their entries, unless an engine's version is new."""
    swept = {family: {"no tiny model": reason} for family, reason in unbuilt.items()}
    setups = dict(stored()["setups"])
    for family, entry in (item for lane in lanes for item in lane.items()):
        setups |= entry.pop("setups")
        merged = swept.setdefault(family, {"rules": digest_of_rules(family)})
        kinds = {key: sorted({*merged.get(key, ()), *entry[key]}) for key in ("quantized", "kept")}
        merged |= entry | kinds
    families = (stored()["families"] if stored()["engines"] == versions else {}) | swept
    write(versions, setups, families)


def amend(lanes, chosen):
    """Replaces only the runs whose names match `chosen`, in the engines that were asked."""
    versions, setups, families = (stored()[key] for key in ("engines", "setups", "families"))
    for family, entry in (item for lane in lanes for item in lane.items()):
        setups |= entry["setups"]
        engine, old = next(name for name in versions if name in entry), families[family]
        if not (isinstance(entry[engine], dict) and isinstance(old.get(engine), dict)):
            continue  # it does not load the bf16 model
        for key in engine, engine + DEQUANTIZING:
            rest = {
                name: run for name, run in old.pop(key, {}).items() if not re.search(chosen, name)
            }
            if (runs := rest | entry.get(key, {})) or key == engine:
                old[key] = runs
        if WAY_BACK in entry:
            old[WAY_BACK] = entry[WAY_BACK]
    write(versions, setups, families)


def write(versions, setups, families):
    def lines(entries):
        rows = (
            f'"{name}": {json.dumps(entries[name], sort_keys=True)}' for name in sorted(entries)
        )
        return "{\n" + ",\n".join(rows) + "\n}"

    tables = f'"setups": {lines(setups)}, "families": {lines(families)}'
    FILE.write_text(f'{{"engines": {json.dumps(versions)}, {tables}}}\n')
    stored.cache_clear()
    print(counts := table(stored()))
    PAGE.write_text(_TABLE.sub(counts, PAGE.read_text()))


def table(evidence):
    rows = [("engine", "types tried", *_OUTCOMES), ["---"] * 6]
    for engine, version in evidence["engines"].items():
        for path in ("", DEQUANTIZING) if engine == "transformers" else ("",):
            outcomes = [outcome(entry, engine, path) for entry in evidence["families"].values()]
            counts = [outcomes.count(one) for one in _OUTCOMES]
            label = f"{engine} {version}" + ", dequantizing" * bool(path)
            rows.append((label, sum(counts[:3]), *counts))
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def outcome(entry, engine, path=""):
    if entry.get("default", "") is None:
        return "nothing to quantize"
    if not isinstance(results := entry.get(engine), dict):
        return _OUTCOMES[3]
    faults = (
        entry.get(engine + path, {}) if path else {n for n in results if results[n] is not True}
    )
    setups = entry.get("setups") or stored()["setups"]  # an entry has them until it is stored
    right = [name for name in results if name not in faults and "layers_kept" not in setups[name]]
    return _OUTCOMES[0 if entry["default"] in right else 1 if right else 2]
