"""Put a chat through a model's template, which may skip what it does not expect and say nothing."""

from contextlib import suppress
from itertools import chain
from typing import Any

from fp8convert.errors import Fp8ConvertError, shortage
from fp8convert.evaluate.records import Chat
from fp8convert.storage.documents import Document

_USUAL_ROLES = ("user", "assistant")
_OTHER_NAMES = {"developer": "system", "function": "tool", "model": "assistant"}
_PROBE = "A probe of the template"


class ChatTemplate:
    def __init__(self, tokenizer: Any, model: str) -> None:
        self.tokenizer, self.model = tokenizer, model
        self._takes_parts, self._takes_strings = self._takes(_as_parts(_PROBE)), self._takes(_PROBE)

    def render(self, chat: Chat) -> str:
        if not self.tokenizer.chat_template:
            raise Fp8ConvertError(
                f"{chat.place} is a chat, and {self.model} has no chat template. Give plain text, "
                'or lines of {"text": "..."}.'
            )
        try:
            chat = chat._replace(messages=list(map(self._fitted, chat.messages)))
            chat = self._with_known_roles(chat)
            text = self._apply(chat.messages, chat.options)
            if skipped := self._skipped(chat, text):
                raise ValueError(f"it skips {skipped}")
        except Exception as error:
            if shortage(error):
                raise
            raise Fp8ConvertError(
                f"{chat.place} does not fit the model's chat template ({str(error)[:200]}). "
                "Correct or remove it."
            ) from error
        return text

    def unread(self, chat: Chat) -> list[str]:
        """Return the keys that the template never mentions, such as a message's weight."""
        source = str(self.tokenizer.chat_template)
        keys = chain(chat.options, *chat.messages)
        return [key for key in keys if key not in ("role", "content") and key not in source]

    def _apply(self, messages: list[Document], options: Document) -> str:
        # transformers renders it in Jinja's sandbox. The options are variables, never a template.
        fixed = {"tokenize": False, "chat_template": None}
        return str(self.tokenizer.apply_chat_template(messages, **options | fixed))

    def _tried(self, messages: list[Document], options: Document) -> str:
        with suppress(Exception):
            return self._apply(messages, options)
        return ""

    def _with_known_roles(self, chat: Chat) -> Chat:
        """Give a role its usual name, if the template does not know it by this one."""
        roles = {message["role"] for message in chat.messages} & _OTHER_NAMES.keys()
        names = {role: _OTHER_NAMES[role] for role in roles if self._skips_role(role, chat)}
        renamed = [m | {"role": names.get(m["role"], m["role"])} for m in chat.messages]
        return chat._replace(messages=renamed)

    def _skipped(self, chat: Chat, text: str) -> str | None:
        """Name a part of the chat that leaves no trace in its text."""
        messages, options = chat.messages, chat.options
        for role in sorted({message["role"] for message in messages}.difference(_USUAL_ROLES)):
            if self._skips_role(role, chat):
                return f"the role '{role}'"
        for key in "tools", "documents":
            if options.get(key) and self._tried(messages, _without(options, key)) == text:
                return f'"{key}"'
        bare = [_without(message, "tool_calls") for message in messages]
        if bare != messages and self._tried(bare, options) == text:
            return '"tool_calls"'
        return None

    def _skips_role(self, role: str, chat: Chat) -> bool:
        probe = self._fitted({"content": _PROBE})
        probed = [m | probe if m["role"] == role else m for m in chat.messages]
        return _PROBE not in self._tried(probed, chat.options)

    def _fitted(self, message: Document) -> Document:
        """Content is a string or a list of parts. Give the template its own form, as engines do."""
        content = message["content"]
        if isinstance(content, list) and not self._takes_parts:
            if not all("text" in part for part in content):
                raise ValueError("it takes only text")
            return message | {"content": "\n".join(part["text"] for part in content)}
        if isinstance(content, str) and self._takes_parts and not self._takes_strings:
            return message | {"content": _as_parts(content)}
        return message

    def _takes(self, content: Any) -> bool:
        text = self._tried([{"role": "user", "content": content}], {})
        return _PROBE in text and repr(_PROBE) not in text  # it may print the list itself


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _without(keys: Document, name: str) -> Document:
    return {key: value for key, value in keys.items() if key != name}
