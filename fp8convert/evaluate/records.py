"""One line of a data set or a log, in any usual spelling, as the chat that an engine would get.

Each key is used, refused, or named as unused. A message's other keys go to the template.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fp8convert.errors import Fp8ConvertError
from fp8convert.storage.documents import Document

_TURNS = ("messages", "conversations", "conversation")
TEXT_KEYS = frozenset({*_TURNS, "text", "prompt", "query"})
_OPTIONS = ("documents", "reasoning_effort")  # engines hand these to the template
_OF_CHATS = ("system", "tools", "functions", "chat_template_kwargs", *_OPTIONS)
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_ROLES = {  # ShareGPT's
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(["gpt", "chatgpt", "function_call"], "assistant"),
}


class Passage(NamedTuple):
    text: str
    unused: tuple[str, ...] = ()  # the record's other keys, such as an id or a score


class Chat(NamedTuple):
    messages: list[Document]
    options: Document  # for the template, such as the tools
    place: str  # for messages: its file and line
    unused: tuple[str, ...] = ()


class Query(NamedTuple):
    query: str
    documents: list[str]
    place: str
    unused: tuple[str, ...] = ()


def part_of(record: Any, place: str) -> Passage | Chat | Query:
    keys = _filled(record) if isinstance(record, dict) else {"messages": record}
    _refuse_media(keys, place)
    for name in _TURNS:
        if name in keys:
            return _chat(_unpacked(keys.pop(name)), keys, place)
    match keys:
        case {"prompt": list(prompt), "completion": list(completion), **rest}:
            return _chat(prompt + completion, rest, place)
        case {"prompt": list(prompt), **rest} if "completion" not in rest:
            return _chat(prompt, rest, place)
        case {"prompt": str(prompt), "completion": str(completion), **rest}:
            return _passage(prompt + completion, rest, place)
        case {"text": str(text), **rest}:
            return _passage(text, rest, place)
        case {"query": str(query), "document": str(document), **rest}:
            return Query(query, [document], place, tuple(rest))
        case {"query": str(query), "documents": [_, *_] as documents, **rest} if all(
            isinstance(document, str) for document in documents
        ):
            return Query(query, list(documents), place, tuple(rest))
        case {"query": _} | {"document": _} | {"documents": _}:
            raise Fp8ConvertError(
                f'{place} is not a query with documents. Write {{"query": "...", "documents": '
                '["...", "..."]}.'
            )
    raise _no_chat(place)


def is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and ("role" in turn or "from" in turn)


def _no_chat(place: str) -> Fp8ConvertError:
    return Fp8ConvertError(
        f'{place} is not a chat. Write {{"messages": [{{"role": "user", "content": "..."}}, '
        '...]}, or {"text": "..."}.'
    )


def _filled(keys: Document) -> Document:
    """A table that is saved as JSON has every column in every row, with null where it is empty."""
    return {name: value for name, value in keys.items() if value is not None}


def _unpacked(value: Any) -> Any:
    """Data sets store some values as a string of JSON, as their schemas differ from row to row."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _refuse_media(keys: Document, place: str) -> None:
    for name in filter(keys.get, _MEDIA):
        raise Fp8ConvertError(f'{place} has "{name}", and only text can be run. Remove that key.')


def _passage(text: str, rest: Document, place: str) -> Passage:
    for name in filter(rest.get, _OF_CHATS):
        if str(rest[name]) not in text:
            raise Fp8ConvertError(
                f'{place} has "{name}", which only a chat can use. Write the line as '
                '{"messages": [...]}, or remove that key.'
            )
    return Passage(text, tuple(rest))


def _chat(turns: Any, rest: Document, place: str) -> Chat:
    if not (turns and isinstance(turns, list) and all(map(is_message, turns))):
        raise _no_chat(place)
    messages = [_message(turn, place) for turn in turns]
    if messages[0]["role"] != "system" and rest.get("system"):
        messages.insert(0, _message({"role": "system", "content": rest.pop("system")}, place))
    options = _typed(rest.pop("chat_template_kwargs", None), dict, "chat_template_kwargs", place)
    options |= {name: rest.pop(name) for name in _OPTIONS if name in rest}
    functions = _typed(rest.pop("functions", None), list, "functions", place)  # OpenAI's older key
    tools = _typed(rest.pop("tools", None), list, "tools", place)
    if tools or functions:
        options["tools"] = [*map(_unpacked, tools), *map(_as_function, functions)]
    return Chat(messages, options, place, (*rest, *_parse_arguments(messages)))


def _typed(value: Any, kind: type, name: str, place: str) -> Any:
    value = _unpacked(value) or kind()
    if not isinstance(value, kind):
        expected = "a list" if kind is list else "an object"
        raise Fp8ConvertError(f'In {place}, "{name}" is not {expected}. Correct or remove it.')
    return value


def _as_function(function: Any) -> Document:
    return {"type": "function", "function": function}


def _message(turn: Document, place: str) -> Document:
    message = _filled(turn)
    _refuse_media(message, place)
    role = message.pop("from", None) if "role" not in message else message["role"]
    calls = _typed(message.pop("tool_calls", None), list, "tool_calls", place)
    if call := message.pop("function_call", None):
        calls.append(_as_function(call))
    has_content = calls or turn.keys() & {"content", "value", "refusal"}
    if not (isinstance(role, str) and has_content):
        raise _no_chat(place)
    if calls:
        message["tool_calls"] = calls
    if "reasoning" in message:  # templates know it by either name
        message.setdefault("reasoning_content", message["reasoning"])
    if "content" not in message:
        message["content"] = message.pop("value", "")
    content = message["content"] or message.pop("refusal", "")
    if isinstance(content, list):
        content = [_content_part(part, place) for part in content]
    role = role.strip().lower()
    return message | {"role": _ROLES.get(role, role), "content": content}


def _content_part(part: Any, place: str) -> Document:
    match part:
        case str(text) | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"text": str(text)} if str(part.get("type", "text")).endswith("text"):
            return {"type": "text", "text": text}
        case {"type": "thinking"}:
            return dict(part)
    kind = part.get("type", "?") if isinstance(part, dict) else type(part).__name__
    raise Fp8ConvertError(
        f"{place} has a part of the type {str(kind)[:40]}, and only text can be run. Remove it."
    )


def _parse_arguments(messages: list[Document]) -> Iterator[str]:
    """Make each call's arguments an object, as vLLM does. Yield a name for those that are none."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(function, dict):
                arguments = _unpacked(function.get("arguments")) or {}
                function["arguments"] = arguments if isinstance(arguments, dict) else {}
                if not isinstance(arguments, dict):
                    yield "arguments that are no JSON object"
