"""A program that renders a chat template, which is a stranger's code, in Jinja's sandbox.

It reads the template and the messages as JSON, and answers with the text or an error. It imports
nothing of Bitline, so that it starts quickly.
"""

import json
import sys
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MOST_BYTES, _MOST_SECONDS, _MOST_CHARACTERS = 1 << 30, 5, 1 << 24


class _Generation(Extension):
    """Templates put {% generation %} around the model's words, for training. It changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(chat: dict[str, Any], messages: list[dict[str, str]]) -> str:
    """Render a template with the settings and the names that transformers gives it."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().astimezone().strftime(form)
    given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    text = environment.from_string(chat["template"]).render(chat["tokens"] | given)
    if len(text) > _MOST_CHARACTERS:
        raise TemplateError(f"it makes a text of {len(text):,} characters")
    return text


def main() -> None:
    if sys.platform == "linux":  # elsewhere, only the caller's limit on time holds
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (_MOST_SECONDS, _MOST_SECONDS))
    request = json.load(sys.stdin)
    try:
        answer = {"text": render(json.loads(request["chat"]), request["messages"])}
    except Exception as error:  # since a template can raise an error of any kind
        answer = {"error": str(error) or type(error).__name__}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
