"""What web/train.js asks of the server: the choices for `data`, and a run's report."""

import asyncio
from html import escape

from aiohttp import web

from ..errors import FewStepError
from .common import running_server
from .train_data import data_choices
from .train_folder import RunFolder

# Other nodes can write to the output folder too, so the report may run no script and load nothing. Headers would not
# do: with --disable-api-nodes, ComfyUI replaces their policy by its own.
REPORT_FRAME = """<!doctype html>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>FewStep: {name}</title>
<iframe sandbox title="Report" style="position: fixed; inset: 0; width: 100%; height: 100%; border: 0" srcdoc="{page}">
</iframe>
"""


async def _data(_: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(data_choices))


async def _report(request: web.Request) -> web.Response:
    try:
        run = RunFolder(request.query.get("run", ""))
    except FewStepError as error:
        return web.Response(status=400, text=str(error))
    if not run.report.is_file():
        return web.Response(status=404, text=f"output/fewstep/{run.name} holds no report. Run the train node again.")
    page = await asyncio.to_thread(run.report.read_text, encoding="utf-8", errors="replace")
    return web.Response(text=REPORT_FRAME.format(name=escape(run.name), page=escape(page)), content_type="text/html")


def add_routes() -> None:
    if server := running_server():
        server.routes.get("/fewstep/data")(_data)
        server.routes.get("/fewstep/report")(_report)
