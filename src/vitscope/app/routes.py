"""The server's routes. A request names images, models and reports by the server's own keys, and never by a path."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, get_type_hints

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.requests import ClientDisconnect

import vitscope.drawing
from vitscope.app import audits, browsing, features, findings, heatmaps, hiding, marking, repairs, saved
from vitscope.app.description import describe
from vitscope.app.images import check_upload_size
from vitscope.app.jobs import Job, Length, Reply
from vitscope.app.workbench import Workbench
from vitscope.errors import InputError, first_line

Handler = Callable[[Workbench, Any], Reply]
SHORT: dict[str, Handler] = {
    "images": browsing.images,
    "classes": heatmaps.classes,
    "heatmap": heatmaps.heatmap,
    "occlusion": hiding.occlusion,
    "patch": features.patch,
    "edit": features.edit,
    "examples": features.examples,
    "circuit": features.circuit,
    "list-again": audits.list_again,
    "audit": audits.audit,
    "repair": repairs.repair,
    "export": repairs.export,
}
LONG: dict[str, Handler] = {
    "check": heatmaps.check,
    "curves": hiding.curves,
    "outlines": marking.outlines,
    "findings": findings.findings,
}
# These only change files. They do not wait in the queue, and nothing cancels them.
CHANGES: dict[str, Handler] = {
    "stroke": marking.stroke,
    "rename": saved.rename,
    "remove-upload": saved.remove_upload,
    "dismiss": saved.dismiss,
}
PROGRESS_EVERY = 0.25  # seconds

_STATIC, _TEMPLATES = Path(__file__).parent / "static", Path(vitscope.drawing.__file__).parent / "templates"
_FILES = {path.name: path for path in (*_STATIC.iterdir(), _TEMPLATES / "page.css", _TEMPLATES / "common.js")}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}  # Windows's registry may give wrong ones
_REPORT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def build_app(bench: Workbench) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.exception_handler(InputError)
    def bad_input(request: Request, error: InputError) -> Response:
        return PlainTextResponse(str(error).encode(errors="replace"), 400)

    @app.exception_handler(OSError)
    def bad_disk(request: Request, error: OSError) -> Response:
        return PlainTextResponse(f"{first_line(error)}. Check the server's disk and its permissions.", 500)

    @app.exception_handler(RequestValidationError)
    def bad_request(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return bad_input(request, InputError(f"{first['loc'][-1]}: {first['msg']}. Correct the URL."))

    @app.exception_handler(ClientDisconnect)
    def interrupted(request: Request, error: ClientDisconnect) -> Response:
        return PlainTextResponse("The upload was interrupted. Open the image again.", 400)

    @app.get("/")
    def page() -> Response:
        return static("index.html")

    @app.get("/static/{name}")
    def static(name: str) -> Response:
        if name not in _FILES:
            return PlainTextResponse("There is no such file.", 404)
        return FileResponse(_FILES[name], media_type=_TYPES.get(_FILES[name].suffix))

    @app.get("/api/workbench")
    def workbench() -> Response:
        return _json(describe(bench))

    @app.get("/api/work")
    def work() -> Response:
        return _json({"work": bench.work.describe(), "revision": bench.revision})

    @app.get("/thumbnails/{image}")
    def thumbnail(image: str) -> Response:
        return Response(bench.images.thumbnail(image), media_type="image/jpeg")

    @app.get("/reports/{name}/{page}")
    def report(name: str, page: str) -> Response:
        if (file := saved.page_file(bench, name, page)) is None:
            return PlainTextResponse("There is no such report. Look for it under Saved, or make it again.", 404)
        return FileResponse(file, headers={"Content-Security-Policy": _REPORT_POLICY})

    @app.post("/api/uploads")
    async def upload(request: Request, name: str = "the image") -> Response:
        content = bytearray()
        check_upload_size(name, int(request.headers.get("content-length", 0)))
        async for chunk in request.stream():
            content += chunk
            check_upload_size(name, len(content))
        image = await run_in_threadpool(bench.images.add_upload, name, bytes(content))
        return _json({"image": image})

    for kind, handler in (SHORT | LONG).items():
        app.post(f"/api/{kind}")(_queued(handler, bench, "long" if kind in LONG else "short"))
    for kind, handler in CHANGES.items():
        app.post(f"/api/{kind}")(_at_once(handler, bench))
    return app


def _queued(handler: Handler, bench: Workbench, length: Length) -> Callable[..., Any]:
    async def route(request: Request, question: Any, slot: str) -> Response:
        job = bench.queue.submit(slot, lambda: handler(bench, question), length)
        return StreamingResponse(_lines(job, request), media_type="application/x-ndjson")

    return _with_body_of(handler, route)


def _at_once(handler: Handler, bench: Workbench) -> Callable[..., Any]:
    def route(question: Any) -> Response:
        return _json(handler(bench, question))

    return _with_body_of(handler, route)


def _with_body_of(handler: Handler, route: Callable[..., Any]) -> Callable[..., Any]:
    """Give the route's request body the type of the handler's `question`."""
    route.__annotations__["question"] = get_type_hints(handler)["question"]
    return route


def _json(reply: Reply) -> Response:
    return Response(json.dumps(reply), media_type="application/json")


async def _lines(job: Job, request: Request) -> AsyncIterator[str]:
    """Yield lines of JSON: the job's progress at intervals, and then its outcome. A disconnect cancels the job."""
    outcome = asyncio.wrap_future(job.outcome)
    try:
        while not await request.is_disconnected():
            await asyncio.wait([outcome], timeout=PROGRESS_EVERY)
            if outcome.done():
                yield _line(outcome.result())
                return
            yield _line({"progress": job.progress})
    finally:
        job.cancel()


def _line(message: Reply) -> str:
    try:
        return json.dumps(message, allow_nan=False) + "\n"
    except ValueError:
        return _line({"error": "The model gave NaN or infinity. Try a smaller change, or --dtype float32."})
