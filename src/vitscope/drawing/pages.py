"""Self-contained HTML pages, which need no server and no network. Jinja escapes all text."""

from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def render(template: str, **values: Any) -> str:
    """Fill in a subject's template. "audits/audit.html" names vitscope/audits/templates/audit.html.

    A template may include the files in its own folder, and the shared ones in vitscope/drawing/templates/.
    """
    subject, name = template.split("/")
    loader = ChoiceLoader([PackageLoader(f"vitscope.{subject}"), PackageLoader("vitscope.drawing")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(name).render(**values)
