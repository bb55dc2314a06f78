"""Changes to what has been saved, and the pages of saved results."""

from dataclasses import dataclass
from pathlib import Path

from vitscope.app.audits import audit_folder
from vitscope.app.jobs import Reply
from vitscope.app.workbench import Workbench
from vitscope.audits import audit_page, repair_page, report_page
from vitscope.errors import InputError

# For each kind of result, its pages and the text of a link to each.
PAGES = {
    "audit": {audit_page.PAGE: "The whole audit"},
    "circuit": {"circuit.html": "Its page"},
    "repair": {repair_page.PAGE: "The whole repair", report_page.REPORT: "The report for a reviewer"},
}


@dataclass(frozen=True)
class NameQuestion:
    """The name of a result's folder, or the key of an image."""

    name: str


@dataclass(frozen=True)
class RenameQuestion(NameQuestion):
    title: str


def rename(bench: Workbench, question: RenameQuestion) -> Reply:
    """Only the title changes, so that links and printed commands keep working."""
    if (saved := bench.memory.get(question.name)) is None:
        raise InputError("The server has no such result. Reload the page.")
    if not (title := question.title.strip()):
        raise InputError("The name is empty. Type one.")
    bench.memory.keep(question.name, saved.model_copy(update={"title": title}))
    return {}


def remove_upload(bench: Workbench, question: NameQuestion) -> Reply:
    bench.images.remove_upload(question.name)
    return {}


def dismiss(bench: Workbench, question: NameQuestion) -> Reply:
    bench.work.dismiss(question.name)
    return {}


def page_file(bench: Workbench, name: str, page: str) -> Path | None:
    if name == bench.given_audit:
        kind, folder = "audit", audit_folder(bench, name)
    elif name in bench.memory:
        kind, folder = bench.memory[name].kind, bench.out / name
    else:
        return None
    return folder / page if page in PAGES.get(kind, ()) and (folder / page).is_file() else None
