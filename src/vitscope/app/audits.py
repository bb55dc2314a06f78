"""The Audit view's last step, which runs an audit, and opening an audit for the other views."""

from dataclasses import dataclass
from pathlib import Path

import vitscope
from vitscope.api.audit_data import source_path, with_columns_of
from vitscope.app.drawings import DrawingFolder
from vitscope.app.jobs import Reply
from vitscope.app.memory import Saved
from vitscope.app.workbench import MAIN, NoQuestion, Workbench, audit_identity
from vitscope.audits.audit_result import Audit
from vitscope.audits.config import is_drawing
from vitscope.data.aliases import DataLike
from vitscope.drawing.commands import data_words, model_flags
from vitscope.drawing.pages import short_path
from vitscope.errors import InputError

_FEW_IMAGES = 3  # a drawing on fewer can teach a place in the image, and not a thing


@dataclass(frozen=True)
class AuditQuestion:
    """The subject in `words` takes the place of its drawing. With `start`, the audit is run unless it has been."""

    words: str | None = None
    start: bool = False


def audit(bench: Workbench, question: AuditQuestion) -> Reply:
    """Return the command for an audit with the current drawings, and its verdict if it has been run."""
    words, drawings = question.words, bench.drawings.as_they_are()
    if is_drawing(words):
        raise InputError("Say in words what the images show, such as: a bird.")
    if question.start:
        bench.list_again()
    if words:
        drawings.pop(None, None)
    images = bench.data_key, bench.stamp(bench.to_audit), bench.stamp(bench.test_images)
    data = short_path(data_words(bench.data)[0])
    name = bench.memory.name_for(
        "audit", [Path(data).stem], bench.model_key, images, words, drawings, bench.limit, bench.seed
    )
    if name in bench.memory:
        return {"name": name} | bench.memory[name].reply

    subject = f"the subject “{words}”" if words else "your drawing of the subject" if None in drawings else None
    said = [*filter(None, [subject]), *(f"the cue “{cue}”" for cue in drawings if cue)]
    title, link = f"Audit of {data}" + f", with {' and '.join(said)}" * bool(said), {"view": "repair", "audit": name}

    def run() -> None:
        kept = bench.drawings.keep(drawings)
        bench.audits[name] = result = vitscope.audit(
            bench.model(MAIN),
            bench.data,
            bench.out / name,
            test=bench.test,
            subject=words or kept.subject,
            cue=kept.cues,
            limit=bench.limit,
            seed=bench.seed,
            progress=False,
        )
        bench.findings.pop(name, None)
        reply = {"verdict": result.verdict, "data": bench.data_key, "commands": [_command(bench, name, words, kept)]}
        bench.memory.keep(name, Saved(kind="audit", title=title, model=bench.model_key, link=link, reply=reply))

    if question.start:
        bench.work.start(name, title, link, run)
    return {
        "name": name,
        "images": min(len(bench.to_audit), bench.limit or len(bench.to_audit)),
        "said": said,
        "is_sparse": any(len(drawing.images) < _FEW_IMAGES for drawing in drawings.values()),
        "is_guessed": not subject and not any(example.regions for example in bench.to_audit),
        "commands": [_command(bench, name, words, bench.drawings.current)],
    }


def list_again(bench: Workbench, question: NoQuestion) -> Reply:
    bench.list_again()
    return {}


def opened_audit(bench: Workbench, name: str) -> Audit:
    """Return the audit that the server was started with, or one that it has saved."""
    saved = bench.memory.get(name)
    if name != bench.given_audit and not (saved and saved.kind == "audit"):
        raise InputError("The server has no such audit. Choose another, run one under Audit, or give it as --audit.")
    if name not in bench.audits:
        bench.audits[name] = _load(bench, name)
    return bench.audits[name]


def checked_audit(bench: Workbench, name: str) -> Audit:
    """Open an audit again as `vitscope repair` would, which raises if its images or labels have changed since."""
    shown = opened_audit(bench, name)
    if name != bench.given_audit:
        audit = _load(bench, name)
    elif bench.given_folder:
        audit = vitscope.load_audit(bench.given_folder, model=shown._findings.survey.model, progress=False)
    else:
        return shown
    if audit_identity(audit) != audit_identity(shown):
        raise InputError(f"{audit_folder(bench, name)} now holds another audit. Restart the workbench to open that.")
    return audit


def _load(bench: Workbench, name: str) -> Audit:
    is_same_data = bench.memory[name].reply["data"] == bench.data_key
    data = bench.data if is_same_data and source_path(bench.data) is None else None
    return vitscope.load_audit(bench.out / name, model=bench.model(MAIN), data=data, progress=False)


def audit_folder(bench: Workbench, name: str) -> Path:
    """An audit that was passed as an object is saved first, so that a command can name it."""
    if name == bench.given_audit and bench.given_folder:
        return bench.given_folder
    if name == bench.given_audit and not (bench.out / name).is_dir():
        bench.audits[name].save(bench.out / name)
    return bench.out / name


def _command(bench: Workbench, name: str, words: str | None, drawings: DrawingFolder) -> str:
    flags: list[str | int | Path] = [*data_words(bench.data), *model_flags(bench.model(MAIN))]
    flags += ["--subject", subject] if (subject := words or drawings.subject) else []
    flags += [word for cue in drawings.cues for word in ("--cue", cue)]
    flags += [] if bench.test is None else ["--test", _test_word(bench.test, bench.data)]
    flags += ["--limit", bench.limit] if bench.limit else []
    return bench.command("audit", *flags, "--out", bench.out / name)


def _test_word(test: DataLike, data: DataLike) -> str:
    """The flags of `audit` describe its data. Test images that are read in another way get a placeholder."""
    path = data_words(test)[0]
    return path if with_columns_of(test, data).options() == with_columns_of(path, data).options() else "TEST"
