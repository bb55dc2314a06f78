"""Self-contained HTML pages: no server, no network. Jinja escapes all text."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render(template: str, **values: Any) -> str:
    environment = Environment(loader=PackageLoader("vitscope.report"), autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(**values)
