"""Renders a conversation as transformers' `apply_chat_template` does, without importing it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from chairlift.errors import StartupError
from chairlift.model_files import ModelFiles
from gateway.errors import invalid
from gateway.request import Message


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


def read_template(path: str | Path) -> Template:
    try:
        source = Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"cannot read the chat template {path}: {error}") from error
    if not source.strip():
        raise StartupError(f"the chat template {path} is empty")
    return _compile(source, str(path))


def find_template(files: ModelFiles) -> Template | None:
    """The model's own template, if it has one."""
    if (path := files.folder / "chat_template.jinja").is_file():
        return read_template(path)
    source = files.read_json("tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return _compile(source, f"of {files.source}") if source else None


def _compile(source: str, origin: str) -> Template:
    try:
        return _ENVIRONMENT.from_string(source)
    except TemplateSyntaxError as error:
        raise StartupError(
            f"the chat template {origin} is not valid Jinja: line {error.lineno}: {error.message}"
        ) from error


def render(
    template: Template, messages: Sequence[Message], special_tokens: Mapping[str, str]
) -> str:
    turns = [{"role": message.role, "content": message.content} for message in messages]
    try:
        return template.render(
            special_tokens, messages=turns, tools=None, documents=None, add_generation_prompt=True
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise invalid(f"the chat template refused messages: {error}") from error
