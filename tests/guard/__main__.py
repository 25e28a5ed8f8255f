"""Check this checkout against the record. The status is 1 if more than wording differs.

To see a difference in full, dump the same cases from two checkouts, and compare the dumps.
"""

import argparse
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import fp8convert
from tests.guard import dumps, record
from tests.guard.grid import cases
from tests.guard.observe import WORDING, observe


def observations(chosen):
    print(f"{len(chosen)} cases, of {Path(fp8convert.__file__).parent}", file=sys.stderr)
    with TemporaryDirectory() as scratch, chdir(scratch):
        for case in chosen:
            yield case.name, observe(case)


def check(chosen):
    recorded, changed = record.read(), set()
    for name, fields in observations(chosen):
        if keys := record.differing(recorded.get(name, {}), record.digests(fields)):
            print(record.describe(name, keys))
            changed.update(keys)
    return not WORDING.issuperset(changed)


def renew(chosen, wording_only):
    """With `wording_only`, a case that differs in more than that keeps its line."""
    before = record.read() if record.PATH.exists() else {}
    after = {case.name: before[case.name] for case in cases() if case.name in before}
    for name, fields in observations(chosen):
        digests = record.digests(fields)
        keys = record.differing(after.get(name, {}), digests)
        if not wording_only or WORDING.issuperset(keys):
            after[name] = digests
        else:
            print(record.describe(name, keys))
    record.write(after)


def main():
    parser = argparse.ArgumentParser("python -m tests.guard", description=__doc__)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--record", action="store_true", help="accept what this checkout gives")
    action.add_argument("--record-wording", action="store_true", help="accept only new wording")
    action.add_argument("--dump", type=Path, metavar="DIR", help="write every field in full")
    action.add_argument("--compare", type=Path, nargs=2, metavar="DIR", help="compare two dumps")
    parser.add_argument("--wide", type=int, metavar="N", help="dump more cases, N of them by lot")
    parser.add_argument("--only", default="", metavar="TEXT", help="only cases with this text")
    parser.add_argument("--wording", action="store_true", help="let --compare show wording too")
    arguments = parser.parse_args()
    if arguments.compare:
        before, after = map(dumps.read, arguments.compare)
        return dumps.compare(before, after, arguments.only, arguments.wording)
    if arguments.wide is not None and not arguments.dump:
        parser.error("--wide needs --dump, since those cases are not recorded")
    chosen = [case for case in cases(arguments.wide) if arguments.only in case.name]
    if not chosen:
        parser.error(f"no case has '{arguments.only}' in its name")
    if arguments.dump:
        return dumps.write(arguments.dump.absolute(), observations(chosen))
    if arguments.record or arguments.record_wording:
        return renew(chosen, arguments.record_wording)
    return check(chosen)


sys.exit(1 if main() else 0)
