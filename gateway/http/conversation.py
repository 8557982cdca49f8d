"""A body's `messages`, and the fields that say how the chat template writes them."""

from typing import Any

from msgspec import Struct

from gateway.errors import invalid
from gateway.http.bodies import parse
from gateway.limits import MAX_MESSAGES
from gateway.request import ChatOptions, Prompt, Turn


class Conversation(Struct):
    messages: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class Message(Struct):
    role: str
    content: str | list[dict[str, Any]]
    name: str | None = None


class TextPart(Struct):
    type: str
    text: str


def take_conversation(fields: dict[str, Any]) -> Prompt:
    """Removes its fields from a body's."""
    own = {name: fields.pop(name, None) for name in Conversation.__struct_fields__}
    given = parse(own, Conversation)
    if not given.messages:
        raise invalid("messages is empty", "messages")
    size = sum(len(c) if isinstance(c := m.get("content"), list) else 1 for m in given.messages)
    if max(size, len(given.messages)) > MAX_MESSAGES:
        raise invalid(f"messages holds at most {MAX_MESSAGES} messages or parts", "messages")
    if given.add_generation_prompt and given.continue_final_message:
        raise invalid(
            "continue_final_message and add_generation_prompt cannot both be true",
            "continue_final_message",
        )
    options = ChatOptions(
        add_generation_prompt=(
            given.add_generation_prompt is not False and not given.continue_final_message
        ),
        continue_final_message=given.continue_final_message,
        variables=given.chat_template_kwargs,
    )
    turns = [_turn(each, f"messages[{i}].") for i, each in enumerate(given.messages)]
    return Prompt(messages=turns, chat=options)


def _turn(fields: dict[str, Any], path: str) -> Turn:
    message = parse(fields, Message, path)
    content = message.content
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{path}content[{i}].") for i, part in enumerate(content))
    return Turn(message.role, content, message.name)


def _text(part: dict[str, Any], path: str) -> str:
    if isinstance(kind := part.get("type"), str) and kind != "text":
        message = f"{path}type {kind[:100]!r} is not supported: only text parts are"
        raise invalid(message, f"{path}type")
    return parse(part, TextPart, path).text
