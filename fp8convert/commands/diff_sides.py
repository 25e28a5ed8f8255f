"""Read the sides of a `diff`, and a source among them as `convert` read it."""

from collections.abc import Mapping

from fp8convert.arguments import PathLike
from fp8convert.commands.sources import read_source
from fp8convert.formats import has_codes
from fp8convert.model.mending import mended
from fp8convert.storage.documents import Document
from fp8convert.storage.listing import Listing, read_listing, recorded_leave_out, recorded_rules
from fp8convert.storage.sources import find_files, finished
from fp8convert.storage.trainers.saves import open_save


def read_sides(
    places: Mapping[str, PathLike],
    download: bool,
    config_from: PathLike | None,
    rules: Document | None,
) -> tuple[dict[str, Listing], str]:
    """Return the listings, and the key of the one that --lora and --config-from apply to.

    A source is read as `convert` read it: mended, and without what the manifest says was left out.
    """
    found = {key: find_files(place, download) for key, place in places.items()}
    globs = {key: recorded_leave_out(files) for key, files in found.items()}
    rules = rules or recorded_rules(found["a"]) or recorded_rules(found["b"])

    def as_stored(key: str) -> Listing:
        return read_listing(finished(open_save(found[key])))

    def as_source(key: str, config_from: PathLike | None = None) -> Listing:
        left_out = sorted({*globs["a"], *globs["b"]} - {*globs[key]})
        return read_source(places[key], download, config_from, left_out, rules=rules)

    if "source" in places:
        sides = {key: as_stored(key) for key in "ab"}
        return sides | {"source": as_source("source", config_from)}, "source"
    # A save with two models in it cannot be read without the globs.
    lacks_globs = {"a": globs["b"] and not globs["a"], "b": globs["a"] and not globs["b"]}
    listings = {key: as_source(key) if lacks_globs[key] else as_stored(key) for key in "ab"}
    made_a, made_b = map(_signs_of_conversion, listings.values())
    trained = "b" if made_a > made_b else "a"
    if config_from is not None:
        listings[trained] = as_source(trained, config_from)
    elif made_a == made_b:  # they are peers, so what one lacks is a difference
        listings |= {key: as_stored(key) for key in "ab" if lacks_globs[key]}
    elif not lacks_globs[trained]:
        listings[trained] = mended(listings[trained], rules=rules)
    return listings, trained


def _signs_of_conversion(listing: Listing) -> tuple[bool, ...]:
    recorded = listing.recorded or {}
    return "lora" in recorded, has_codes(listing), "requantize" in recorded
