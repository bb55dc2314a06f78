"""The first half of the Repair view: what an audit found."""

from dataclasses import dataclass

from vitscope.app.audits import opened_audit
from vitscope.app.jobs import Reply
from vitscope.app.workbench import Workbench
from vitscope.audits import audit_text as text, check_text
from vitscope.audits.audit_page import EXAMPLES, UNTESTED_EXAMPLES, is_leading, is_question
from vitscope.audits.audit_result import Audit
from vitscope.audits.cues import Cue
from vitscope.audits.pictures import CUE_LEGEND, SUBJECT_LEGEND, Painter
from vitscope.drawing.pages import short_path
from vitscope.runs.progress import progress_bar


@dataclass(frozen=True)
class FindingsQuestion:
    audit: str = ""


def findings(bench: Workbench, question: FindingsQuestion) -> Reply:
    audit = opened_audit(bench, question.audit)
    if question.audit not in bench.findings:
        cards, painter = [], Painter(audit._findings.survey)
        with progress_bar("Drawing the cues", len(audit.cues), show=False) as advance:
            for cue in audit.cues:
                cards.append(_card(audit, cue, painter))
                advance(1)
        saved = bench.memory.get(question.audit)
        bench.findings[question.audit] = {
            "name": question.audit,
            "verdict": audit.verdict,
            "basis": text.basis(audit.subject_by, audit.reuses_cues),
            "model": short_path(audit.model),
            "cues": cards,
            "checks": [_check(audit, line) for line in check_text.lines(audit._findings)],
            "subjects": [picture._asdict() for picture in painter.subjects()],
            "legends": {"cue": CUE_LEGEND, "subject": SUBJECT_LEGEND},
            "commands": saved.reply["commands"] if saved else [],
        }
    return bench.findings[question.audit]


def _check(audit: Audit, line: check_text.Line) -> Reply:
    """Its `lists` are the keys of its findings under Images, each with the text of the link."""
    lists = [(str(line.check), "Show the images")] * (line.is_problem and line.check != "properties")
    if line.check == "slices":
        lists = [(f"slices-{number}", f"Show {found.description}") for number, found in enumerate(audit.slices, 1)]
    return {"title": line.title, "text": line.text, "is_problem": line.is_problem, "lists": lists}


def _card(audit: Audit, cue: Cue, painter: Painter) -> Reply:
    examples = painter.examples(cue, EXAMPLES if cue.swaps else UNTESTED_EXAMPLES)
    pictures = painter.swap(cue) if cue.kind == "look" else examples
    return {
        "id": cue.id,
        "title": text.title(cue) + " (model-labelled)" * bool(cue.name),
        "ticked": cue.ticked,
        "is_fault": cue.suspect and not is_question(audit._findings),
        "is_leading": is_leading(cue, audit.cues) or cue.kind == "given",
        "is_tested": cue.swaps > 0,
        "dependence": text.dependence(cue, audit.subject_by),
        "figures": " ".join(filter(None, [text.swap_result(cue), text.why_undecided(cue)])) if cue.swaps else "",
        "pictures": [picture._asdict() for picture in pictures],
    }
