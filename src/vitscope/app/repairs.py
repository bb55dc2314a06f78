"""The second half of the Repair view: running a repair, and exporting its model."""

from contextlib import suppress
from dataclasses import dataclass
from textwrap import shorten

import vitscope
from vitscope.app.audits import audit_folder, checked_audit, opened_audit
from vitscope.app.jobs import Reply
from vitscope.app.memory import Saved
from vitscope.app.workbench import Workbench
from vitscope.audits.commands import repair_words
from vitscope.audits.repair_steps import next_steps
from vitscope.drawing.commands import base_model_flags, data_words
from vitscope.errors import InputError
from vitscope.exporters.config import ExportConfig
from vitscope.models.recipes import model_key
from vitscope.runs.results import Result, Table
from vitscope.runs.shell import command_line

_LONGEST_TITLE = 70  # characters


@dataclass(frozen=True)
class RepairQuestion:
    """Which repair to show.

    Attributes:
        audit: The name of an audit.
        cues: The ids of the cues that should not matter.
        repair: The name of a saved repair. It is shown even if its audit or its test images have changed since.
        start: Whether to run the repair of those cues, unless that has been done.
    """

    cues: list[str]
    audit: str = ""
    repair: str | None = None
    start: bool = False


@dataclass(frozen=True)
class ExportQuestion:
    """The name of a repair. With `start`, its model is exported if need be."""

    repair: str
    format: str = ExportConfig.format
    start: bool = False


def repair(bench: Workbench, question: RepairQuestion) -> Reply:
    """Return a repair's command, and its result if it has been run. `planned` names the one that the cues ask for."""
    saved = bench.memory.get(question.repair or "")
    if question.repair and saved and saved.kind == "repair":
        planned = question.repair
        with suppress(InputError):  # there is then nothing that could be run in its place
            planned = _plan(bench, question)["name"]
        return _result(bench, question.repair) | {"planned": planned}
    plan = _plan(bench, question)
    return (_result(bench, plan["name"]) if plan["name"] in bench.memory else plan) | {"planned": plan["name"]}


def _result(bench: Workbench, name: str) -> Reply:
    saved = bench.memory[name]
    return saved.reply | {"name": name, "models": [bench.key_of_base(saved), name] if name in bench.models else None}


def _plan(bench: Workbench, question: RepairQuestion) -> Reply:
    if question.start:
        bench.list_again()
    audit, chosen = opened_audit(bench, question.audit), sorted(set(question.cues))
    if not audit._findings.survey.find(chosen):
        raise InputError("No cue is ticked. Tick those that should not matter.")
    name = bench.memory.name_for("repaired", chosen, question.audit, chosen, bench.stamp(bench.test_images), bench.seed)
    folder, original = bench.out / name, audit._findings.survey.model
    link = {"view": "repair", "audit": question.audit, "cues": ",".join(chosen), "repair": name}
    described = "; ".join(cue.description for cue in audit.cues if cue.id in chosen)
    title = shorten(f"Repair of {', '.join(chosen)}: {described}", _LONGEST_TITLE, placeholder="…")
    words = repair_words(audit._findings.survey, audit._data, audit_folder(bench, question.audit))
    words += ["--ignore", ",".join(chosen), *([] if bench.test is None else ["--test", *data_words(bench.test)])]
    commands = [bench.command("repair", *words, "--out", folder)]

    def run() -> None:
        checked = checked_audit(bench, question.audit)
        result = vitscope.repair(checked, folder, ignore=chosen, test=bench.test, seed=bench.seed, progress=False)
        reply = {
            "parts": _parts(result),
            "outcome": result.outcome,
            "commands": commands,
            "steps": [step._asdict() for step in next_steps(result.reason, original, folder)],
        }
        saved = Saved(kind="repair", title=title, model=model_key(original), link=link, reply=reply)
        bench.memory.keep(name, saved)
        if result.has_new_head:
            bench.add_model(name, result.model)

    if question.start and name not in bench.memory:
        bench.work.start(name, title, link, run)
    return {"name": name, "commands": commands}


def export(bench: Workbench, question: ExportQuestion) -> Reply:
    """Return the command that exports a repaired model, and what it reported if it has been run."""
    config, repaired = ExportConfig(format=question.format), bench.memory.get(question.repair)
    if repaired is None or repaired.kind != "repair":
        raise InputError("The server has no such repair. Run it again.")
    model, name = (
        bench.model(question.repair),
        bench.memory.name_for("export", [config.format], repaired.contents, config.format),
    )
    title, link = f"Export for {config.format}: {repaired.title}", repaired.link | {"format": config.format}

    def run() -> None:
        reply = {"parts": _parts(vitscope.export(model, bench.out / name, config.format, progress=False))}
        bench.memory.keep(name, Saved(kind="export", title=title, model=repaired.model, link=link, reply=reply))

    base = bench.bases[repaired.model]
    words = [bench.out / question.repair, *base_model_flags(base), "--format", config.format, "--out", bench.out / name]
    reply: Reply = {"name": name, "commands": [command_line("vitscope", "export", *words)]}
    if name in bench.memory:
        return reply | bench.memory[name].reply
    if question.start:
        bench.work.start(name, f"Export for {config.format}", link, run)
    return reply


def _parts(result: Result) -> list[Reply | str]:
    return [part._asdict() if isinstance(part, Table) else part for part in result.view()]
