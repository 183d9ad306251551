"""What the scripts in web/ ask of the server."""

import asyncio
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

import yaml
from aiohttp import web

from ...adapter_file import read_adapter_info
from ...errors import FewStepError
from ...host.sampling.adapters import adapter_path
from ...run.storage.folder import free_path
from ...run.storage.moving import recorded_settings
from ...training.data.saved_prompts import gather_prompts
from ..common import running_server
from .data import data_choices
from .job import PATH_KEYS, Job
from .queue import withdraw
from .runs import HOLDS, NamedRun, keep_snapshot, runs_folder
from .status import Attempt, attempts, describe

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


def _runs(_: Any) -> list[dict[str, Any]]:
    """The last one changed comes first."""
    found = []
    for path in sorted(runs_folder().glob("*/"), key=os.path.getmtime, reverse=True):
        with suppress(FewStepError):  # train.py takes names that the node does not.
            found.append(describe(NamedRun(path.name)))
    return [run for run in found if run["state"] != "new"]


def _recorded_job(asked: Any) -> dict[str, Any] | None:
    record = _run_of(asked).recorded()
    return record.model_dump()["job"] if record else None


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
    if hold and describe(run)["state"] in ("new", "checked", "finished"):
        return
    run.set_hold(hold)
    if hold:
        withdraw(run.name)  # Resume then trains with the node's settings of that time.
    attempts.get(run.name, Attempt()).end = None


def _adapter(asked: Any) -> dict[str, Any]:
    """The adapter that the verdict is on, and how to sample it. With `newest`, or with none yet, the last snapshot."""
    run = _run_of(asked)
    wants_snapshot = (asked.get("newest") or run.held == "stopped") and not run.state().is_finished
    name = run.install().name if run.adapter.exists() and not wants_snapshot else run.keep_newest()
    if name is None or (info := read_adapter_info(adapter_path(name))) is None:
        raise FewStepError(f"{run.name} has no adapter yet. It gets one with its first training step.")
    # Fast wires past the nodes that the adapter has learnt, and those that its teacher skipped.
    without = [node for nodes in info.distilled.values() for node in nodes.split(", ")]
    without += recorded_settings(run.path).get("skip", []) if run.needs.exists() else []
    steps = {"steps": info.usual_steps, "counts": info.for_steps}
    return {"name": name, "method": info.method, "without": without, **steps}


def save_config(asked: Any) -> str:
    """Writes a new folder with a config for train.py, to be run from inside it. Returns the config's place."""
    job = Job.of(asked["graph"], asked["node"])
    if linked := sorted(filter(job.is_wired, job.values)):
        raise FewStepError(f"{linked[0]} comes from another node. Type its value into this one, to save a config.")
    folder = free_path(runs_folder().with_name("fewstep_configs") / NamedRun(job.values["output_name"]).name)
    folder.mkdir(parents=True)
    try:
        settings = {key: value for key, value in job.settings(folder, Path("run")).items() if key != "device"}
        for key in settings.keys() & PATH_KEYS - {"text_encoder"}:
            settings[key] = settings[key].removeprefix(f"{folder}{os.sep}")
        (folder / "config.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True), "utf-8")
    except Exception:
        shutil.rmtree(folder)
        raise
    return f"output/{folder.parent.name}/{folder.name}/config.yaml"


def _route(answer: Callable[[Any], Any]) -> Callable[[web.Request], Any]:
    async def handle(request: web.Request) -> web.Response:
        try:
            result = await asyncio.to_thread(answer, await request.json() if request.body_exists else request.query)
        except (FewStepError, OSError) as error:
            return web.Response(status=400, text=str(error))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return web.Response(status=400, text=f"The request is malformed: {error!r}")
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
        server.routes.get("/fewstep/job")(_route(_recorded_job))
        server.routes.get("/fewstep/report")(_route(_report))
        server.routes.post("/fewstep/hold")(_route(_hold))
        server.routes.post("/fewstep/adapter")(_route(_adapter))
        server.routes.post("/fewstep/prompts")(
            _route(lambda asked: gather_prompts(runs_folder().parent, asked["models"]))
        )
        server.routes.post("/fewstep/keep")(_route(lambda asked: keep_snapshot(asked.get("adapter"))))
        server.routes.post("/fewstep/config")(_route(save_config))
        server.add_on_prompt_handler(_keep_queued_snapshots)
