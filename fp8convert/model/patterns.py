"""Globs and regular expressions that select tensors, from users, rules and checkpoints.

Some expressions would backtrack for years. `re` has no time limit, so the `regex` package matches
them. Engines use `re`, so it is made to give the answers of `re`, and to be slow where that is.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain, islice
from math import prod
from time import thread_time
from typing import Any, Generic, TypeVar

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import some
from fp8convert.model.names import is_later_expert

_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")
_MOST_ALTERNATIVES = 1000
_TIED_HEAD = "lm_head.weight"
_LONGEST_INDEXED = 500  # characters of an expression
# Without a digit, a named character or a backreference, an expression treats all digits alike.
_TELLS_DIGITS_APART = re.compile(r"\d|\\N|\(\?P=")
_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
# CPU time, so a busy machine changes nothing. An ordinary match takes a few microseconds.
_SECONDS_FOR_A_MATCH, _MOST_SECONDS_SAVED = 1e-4, 0.5
_TOO_SLOW = "is a regular expression that takes far too long"
# The group has what is plain text to `re`, and to `regex` may start `{e<=1}` or `[:alpha:]`.
_ONLY_REGEX_READS = re.compile(r"\\N\{|\\.|\{[0-9]*,?[0-9]*\}|(\{|(?<=\[):)", re.DOTALL)
# This never matches. Its fuzzy part turns off the shortcuts with which `regex` would answer
# `(.*)*z` at once, while an engine hangs on it.
_NO_SHORTCUTS = r"|\b\B(?:a){e<=1}"
_REPEAT = re.compile(r"\\.|(\)\s*)?(?:\{([0-9]+)|(\+))", re.DOTALL)
_MOST_UNROLLED = 100_000  # characters, each of which takes some 300 bytes
_NUMBER, _MOST_DIGITS = re.compile("[0-9]+"), 4
_INDEX = re.compile("(?<![0-9A-Za-z])[0-9]+")  # and not the digit of `w1`, which many share
_HIDES_DIGITS = re.compile(r"\\[0-9xuUN]|#")  # in a character's code, or in a comment
_FEW = 32  # patterns, which it is quicker to try than to look up
T = TypeVar("T")


class ByNumbers(Generic[T]):
    """Find the few of many patterns that can match a name, by the numbers that they spell out.

    Lists with an entry for each module differ in little else than the layer's and expert's number.
    """

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        """Each entry is a glob or a `re:` expression, and what to return for it."""
        self._unnumbered: list[T] = []
        self._numbered: dict[str, dict[str, list[T]]] = {}  # by the first number, then the last
        listed = list(entries)
        for pattern, item in listed:
            if len(listed) > _FEW and (numbers := _numbers_in(pattern)):
                first, last = numbers[0][:_MOST_DIGITS], numbers[-1][:_MOST_DIGITS]
                self._numbered.setdefault(first, {}).setdefault(last, []).append(item)
            else:
                self._unnumbered.append(item)

    def candidates(self, name: str) -> list[T]:
        if not self._numbered:
            return self._unnumbered
        # Beside a wildcard, a pattern's number may be only a part of the name's.
        digits = {
            number[start : start + length]
            for number in _NUMBER.findall(name)
            for start in range(len(number))
            for length in range(1, _MOST_DIGITS + 1)
        }
        found = list(self._unnumbered)
        for first in digits & self._numbered.keys():
            for last in digits & self._numbered[first].keys():
                found += self._numbered[first][last]
        return found


def _numbers_in(pattern: str) -> list[str]:
    """Return runs of digits that every match contains. In doubt, return none."""
    if not pattern.startswith("re:"):
        return _INDEX.findall(re.split(r"[\[{]", pattern)[0])
    if len(pattern) > _LONGEST_INDEXED or _HIDES_DIGITS.search(pattern):
        return []
    text = re.sub(r"\[\^?\]?[^\]]*\]", ".", re.sub(r"\\.", ".", pattern))
    while "(" in text and (flatter := re.sub(r"\([^()]*\)", ".", text)) != text:
        text = flatter
    required = re.sub(r"[0-9]?(?:[?*]|\{[0-9,]*\})", ".", text)
    return [] if "|" in required else _INDEX.findall(required)


class Patterns:
    """Match names against globs. A glob matches any run of whole dotted parts of a name.

    `{a,b}` matches either one, and a leading `^` anchors a glob at the start of the name. After
    `re:` comes a regular expression for the start of a module's name, as in llm-compressor.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(patterns)
        sources = {entry: entry[3:] for entry in self.patterns if entry.startswith("re:")}
        self._regexes = Regexes(sources) if sources else None
        globs = (
            f".{glob[1:]}.*" if glob.startswith("^") else f"*.{glob}.*"
            for pattern in self.patterns
            if pattern not in sources
            for glob in islice(_expand(pattern.strip(".")), _MOST_ALTERNATIVES)
        )
        texts, others = [], []
        for glob in globs:
            # Most need no regular expression, and compiling them all would slow a small conversion.
            if plain := re.fullmatch(r"\*(\.[^*?[]*\.)\*|\*\.\*(\w+)\*\.\*", glob):
                texts.append((glob, plain[1] or plain[2]))
            else:
                others.append((glob, glob))
        self._texts, self._globs = ByNumbers(texts), ByNumbers(others)

    def __call__(self, name: str) -> bool:
        dotted = f".{name}."
        # A loop is twice as fast as `any`, and there may be a million names.
        for text in self._texts.candidates(name):
            if text in dotted:
                return True
        for glob in self._globs.candidates(name):
            if fnmatchcase(dotted, glob):
                return True
        return self._regexes is not None and self._regexes(_module_of(name))


def _module_of(name: str) -> str:
    module, _, last = name.rpartition(".")
    return module if last in ("weight", "bias") else name


def _expand(pattern: str) -> Iterator[str]:
    waiting = [pattern]
    while waiting:
        if found := _BRACES.search(glob := waiting.pop()):
            choices = reversed(found[1].split(",")[:_MOST_ALTERNATIVES])
            waiting += (glob[: found.start()] + choice + glob[found.end() :] for choice in choices)
        else:
            yield glob


def unmatched(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the patterns that match none of the names."""
    left = {pattern: Patterns([pattern]) for pattern in patterns}
    index = ByNumbers((pattern, pattern) for pattern in left)
    for name in names:
        if not left:
            break
        for pattern in index.candidates(name):
            if pattern in left and left[pattern](name):
                del left[pattern]
    return list(left)


def check_patterns(flag: str, patterns: Sequence[str], names: Sequence[str], kind: str) -> None:
    """Refuse a pattern that matches nothing. People keep `lm_head` by habit, even a tied one."""
    for pattern in unmatched(patterns, chain([_TIED_HEAD] if flag.endswith("keep") else [], names)):
        raise Fp8ConvertError(f"{flag} '{pattern}' matches no {kind}. {_advice(pattern, names)}")


def _advice(pattern: str, names: Sequence[str]) -> str:
    if pattern.startswith("re:"):
        modules = (_module_of(name) for name in names if ".layers." in name)
        example = next(modules, None) or _module_of(next(iter(names), _TIED_HEAD))
        return (
            f"An expression must match from the start of a module's name, such as {example}, "
            "which has no .weight. Correct it, or drop it if this model has no such module."
        )
    if re.search(r"\.[*+]\w|\\|\$$|\|", pattern):
        return "For a regular expression, put re: before it."
    nearest = _nearest(pattern, names)
    return f"{nearest}Give a glob over whole dotted parts, such as down_proj or 'layers.0.*'."


def _nearest(pattern: str, names: Sequence[str]) -> str:
    from difflib import get_close_matches

    length = pattern.count(".") + 1
    # Later experts repeat the first one's names, and there are too many to compare.
    parts = (name.split(".") for name in names if not is_later_expert(name))
    runs = {".".join(name[i : i + length]) for name in parts for i in range(len(name))}
    nearest = get_close_matches(pattern, runs, cutoff=0.5)
    return f"The nearest names: {some(nearest)}. " if nearest else ""


class BadRegex(Fp8ConvertError):
    def __init__(self, entry: str, fault: str) -> None:
        self.entry, self.text = entry, f"{entry[:200]!r} {fault}"
        super().__init__(f"The entry {self.text}. Correct it, or give full module names.")


class Regexes:
    """Test whether any expression matches the start of a name. May raise `BadRegex`."""

    def __init__(self, by_entry: Mapping[str, str]) -> None:
        """`by_entry` maps each config entry to the expression that was made from it."""
        self._index = ByNumbers(
            (f"re:{source}", (entry, compiled(entry, source))) for entry, source in by_entry.items()
        )
        self._digits_alike = not any(map(_TELLS_DIGITS_APART.search, by_entry.values()))
        self._by_shape: dict[bytes, bool] = {}
        self._seconds_left = _MOST_SECONDS_SAVED

    def __call__(self, name: str) -> bool:
        if not self._digits_alike:
            return self._any_matches(name)
        shape = name.encode(errors="surrogatepass").translate(_TO_ZERO)  # all experts share a few
        if shape not in self._by_shape:
            self._by_shape[shape] = self._any_matches(name)
        return self._by_shape[shape]

    def _any_matches(self, name: str) -> bool:
        candidates = self._index.candidates(name)
        return any(self._matches(entry, pattern, name) for entry, pattern in candidates)

    def _matches(self, entry: str, pattern: Any, name: str) -> bool:
        """All matches share one budget, or a slow expression could take minutes over many names."""
        left = min(max(self._seconds_left, 0) + _SECONDS_FOR_A_MATCH, _MOST_SECONDS_SAVED)
        deadline = thread_time() + left
        while left > 0:
            try:
                return bool(pattern.match(name, timeout=left, concurrent=False))
            except TimeoutError:
                continue  # the timeout also counts other threads' time, so some may be left
            except MemoryError:
                break
            finally:
                left = self._seconds_left = deadline - thread_time()
        raise BadRegex(entry, _TOO_SLOW)


def compiled(entry: str, source: str) -> Any:
    """Compile with `regex` what `re` accepts, to the meaning that it has there."""
    import regex  # few runs have an expression

    try:
        end = "\n)" if re.compile(source).flags & re.VERBOSE else ")"  # after a comment, perhaps
        if _unrolled_length(source) > len(source) + _MOST_UNROLLED:
            raise BadRegex(entry, _TOO_SLOW)
        plain = _ONLY_REGEX_READS.sub(
            lambda found: f"\\{found[1]}" if found[1] else found[0], source
        )
        return regex.compile(f"(?:{plain}{end}{_NO_SHORTCUTS}", regex.VERSION0)
    except (re.error, regex.error, OverflowError, RecursionError, ValueError) as error:
        cause = getattr(error, "msg", error)
        raise BadRegex(entry, f"is no regular expression ({cause})") from error


def _unrolled_length(source: str) -> int:
    """Bound the size of what `regex` compiles, with no time limit: a copy for each least repeat."""
    length, copies = len(source), []
    for after_group, count, plus in _REPEAT.findall(source):
        least = int(count or bool(plus))
        if after_group:
            copies.append(least + 1)
        else:
            length += least
    return length * prod(copies)
