"""The second half of the Repair view: running a repair, and exporting its model."""

from dataclasses import dataclass

import vitscope
from vitscope.app.audits import audit_folder, opened_audit
from vitscope.app.jobs import Reply
from vitscope.app.memory import Saved, folder_name
from vitscope.app.workbench import Workbench
from vitscope.audits.commands import repair_words
from vitscope.audits.repair_steps import next_steps
from vitscope.drawing.commands import base_model_flags, data_words
from vitscope.errors import InputError
from vitscope.exporters.config import ExportConfig
from vitscope.models.recipes import model_key
from vitscope.runs.results import Result, Table
from vitscope.runs.shell import command_line


@dataclass(frozen=True)
class RepairQuestion:
    """An audit's name, and the ids of the cues that should not matter. With `start`, the repair is run if need be."""

    audit: str
    cues: list[str]
    start: bool = False


@dataclass(frozen=True)
class ExportQuestion:
    """The name of a repair. With `start`, its model is exported if need be."""

    repair: str
    format: str = ExportConfig.format
    start: bool = False


def repair(bench: Workbench, question: RepairQuestion) -> Reply:
    """Return the command for this repair, and its result if it has been run."""
    audit, chosen = opened_audit(bench, question.audit), sorted(set(question.cues))
    if not audit._findings.survey.find(chosen):
        raise InputError("No cue is ticked. Tick those that should not matter.")
    name = folder_name("repaired", chosen, question.audit, chosen, bench.stamp(bench.test_images), bench.seed)
    folder, original = bench.out / name, audit._findings.survey.model
    link = {"view": "repair", "audit": question.audit, "cues": ",".join(chosen)}
    title = "Repair of " + " and ".join(f"{cue.id} ({cue.description})" for cue in audit.cues if cue.id in chosen)

    def run() -> None:
        result = vitscope.repair(audit, folder, ignore=chosen, test=bench.test, seed=bench.seed, progress=False)
        reply = {
            "parts": _parts(result),
            "outcome": result.outcome,
            "steps": [step._asdict() for step in next_steps(result.reason, original, folder)],
        }
        saved = Saved(kind="repair", title=title, model=model_key(original), link=link, reply=reply)
        bench.memory.keep(name, saved)
        if result.has_new_head:
            bench.add_model(name, result.model)

    words = repair_words(audit._findings.survey, audit._data, audit_folder(bench, question.audit))
    words += ["--ignore", ",".join(chosen), *([] if bench.test is None else ["--test", *data_words(bench.test)])]
    reply: Reply = {"name": name, "commands": [bench.command("repair", *words, "--out", folder)]}
    if saved := bench.memory.get(name):
        models = [bench.key_of_base(saved), name] if name in bench.models else None
        return reply | saved.reply | {"models": models}
    if question.start:
        bench.work.start(name, title, link, run)
    return reply


def export(bench: Workbench, question: ExportQuestion) -> Reply:
    """Return the command that exports a repaired model, and what it reported if it has been run."""
    config, repaired = ExportConfig(format=question.format), bench.memory.get(question.repair)
    if repaired is None or repaired.kind != "repair":
        raise InputError("The server has no such repair. Run it again.")
    model, name = bench.model(question.repair), f"{question.repair}-{config.format}"
    title, link = f"{repaired.title}, for {config.format}", repaired.link | {"format": config.format}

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
