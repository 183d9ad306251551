"""What the scripts in web/ ask of the server."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from html import escape
from typing import Any

from aiohttp import web

from ...adapter_file import read_adapter_info
from ...errors import FewStepError
from ...host.sampling.adapters import adapter_path
from ...run.storage.folder import RunFolder
from ..common import running_server
from .data import data_choices
from .job import Job, save_job
from .queue import withdraw
from .runs import HOLDS, NamedRun, keep_snapshot, runs_folder
from .status import attempts, describe

# Other nodes can write to the output folder too, so the report may run no script and load nothing. Headers would not
# do: with --disable-api-nodes, ComfyUI replaces their policy by its own.
REPORT_FRAME = """<!doctype html>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>FewStep: {name}</title>
<iframe sandbox title="Report" style="position: fixed; inset: 0; width: 100%; height: 100%; border: 0" srcdoc="{page}">
</iframe>
"""


def _run_of(asked: Any) -> NamedRun:
    return NamedRun(str(asked.get("run", "")))


def _job_of(asked: Any) -> Job:
    return Job.of(asked["graph"], asked["node"])


def _runs(_: Any) -> list[dict[str, Any]]:
    found = []
    for folder in RunFolder.all_in(runs_folder()):
        with suppress(FewStepError):  # train.py takes names that the node does not.
            found.append(describe(NamedRun(folder.path.name)))
    return found


def _report(asked: Any) -> web.Response:
    run = _run_of(asked)
    if not run.report.is_file():
        raise FewStepError(f"output/fewstep/{run.name} holds no report. Run the train node again.")
    page = run.report.read_text(encoding="utf-8", errors="replace")
    return web.Response(text=REPORT_FRAME.format(name=escape(run.name), page=escape(page)), content_type="text/html")


def _hold(asked: Any) -> None:
    run, hold = _run_of(asked), asked.get("hold")
    if hold not in (*HOLDS, None):
        raise FewStepError(f"hold must be {', '.join(HOLDS)} or null.")
    run.set_hold(hold)
    if hold:
        withdraw(run.name)  # Resume then trains with the node's settings of that time.
    if attempt := attempts.get(run.name):
        attempt.end = None


def _adapter(asked: Any) -> dict[str, Any]:
    """The run's best adapter so far, and how to sample with it."""
    run = _run_of(asked)
    name = run.install().name if run.state().is_finished else run.keep_newest()
    if name is None or (info := read_adapter_info(adapter_path(name))) is None:
        raise FewStepError(f"{run.name} has no snapshot yet. Pause makes one, once training has begun.")
    sampler, without = _job_of(asked).taught(", ".join(info.distilled.values()).split(", ") if info.distilled else ())
    return {"name": name, "method": info.method, "steps": info.usual_steps, "sampler": sampler, "without": without}


def _route(answer: Callable[[Any], Any]) -> Callable[[web.Request], Any]:
    async def handle(request: web.Request) -> web.Response:
        try:
            result = await asyncio.to_thread(answer, await request.json() if request.body_exists else request.query)
        except FewStepError as error:
            return web.Response(status=400, text=str(error))
        return result if isinstance(result, web.Response) else web.json_response(result)

    return handle


def _keep_queued_snapshots(queued: dict[str, Any]) -> dict[str, Any]:
    """Before the run gives way to this job, which it does with a save."""
    for node in queued.get("prompt", {}).values():
        for value in node.get("inputs", {}).values():
            keep_snapshot(value)
    return queued


def add_routes() -> None:
    if server := running_server():
        server.routes.get("/fewstep/data")(_route(lambda _: data_choices()))
        server.routes.get("/fewstep/runs")(_route(_runs))
        server.routes.get("/fewstep/run")(_route(lambda asked: describe(_run_of(asked))))
        server.routes.get("/fewstep/report")(_route(_report))
        server.routes.post("/fewstep/hold")(_route(_hold))
        server.routes.post("/fewstep/adapter")(_route(_adapter))
        server.routes.post("/fewstep/keep")(_route(lambda asked: keep_snapshot(asked.get("adapter"))))
        server.routes.post("/fewstep/config")(_route(lambda asked: save_job(_job_of(asked))))
        server.add_on_prompt_handler(_keep_queued_snapshots)
