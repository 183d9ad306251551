"""A real ComfyUI server on loopback with this pack in it, for the demo and the tests. Standard library only."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

PACK = Path(__file__).resolve().parent.parent
Graph = dict[str, dict[str, Any]]


class WorkflowError(RuntimeError):
    pass


def server_command(python: str, comfyui: Path, base: Path, has_gpu: bool, pack_name: str = "FewStep") -> list[str]:
    """Models, inputs and outputs live in `base`, so the ComfyUI folder itself is left as it is."""
    link = base / "custom_nodes" / pack_name
    link.parent.mkdir(parents=True, exist_ok=True)
    (base / "user").mkdir(exist_ok=True)
    if link.is_symlink():
        link.unlink()
    if sys.platform != "win32":
        link.symlink_to(PACK, target_is_directory=True)
    elif not link.exists():
        import _winapi

        _winapi.CreateJunction(str(PACK), str(link))
    options = ["--base-directory", str(base), "--database-url", "sqlite:///:memory:", "--disable-api-nodes"]
    return [python, str(comfyui / "main.py"), *options, *([] if has_gpu else ["--cpu"])]


class ComfyServer:
    def __init__(self, command: list[str], base: Path, environment: dict[str, str] | None = None) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.base, self.url, self.log = base, f"http://127.0.0.1:{port}", base / "server.log"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.command = [*command, "--listen", "127.0.0.1", "--port", str(port)]
        self.environment = os.environ | (environment or {})

    def __enter__(self) -> Any:
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=self.environment)
        deadline = time.monotonic() + 300
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.request("/queue")
                return self
            except OSError:
                time.sleep(0.3)
        self.process.kill()
        raise RuntimeError("ComfyUI did not start:\n" + self.log.read_text(errors="replace"))

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()

    def request(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        try:
            with self.opener.open(urllib.request.Request(self.url + path, data), timeout=60) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            raise WorkflowError(error.read().decode()) from None

    def queue(self, graph: Graph, client: str = "script") -> str:
        reply = self.request("/prompt", {"prompt": graph, "client_id": client})
        if reply["node_errors"]:
            raise WorkflowError(json.dumps(reply["node_errors"]))
        return reply["prompt_id"]

    def wait(self, job: str, seconds: float = 600) -> list[Path]:
        """The images that the job saved."""
        deadline = time.monotonic() + seconds
        while not (history := self.request(f"/history/{job}")):
            if time.monotonic() > deadline:
                raise TimeoutError(self.log.read_text(errors="replace")[-3000:])
            time.sleep(0.05)
        for kind, details in history[job]["status"]["messages"]:
            if kind in ("execution_error", "execution_interrupted"):
                raise WorkflowError(details.get("exception_message", "interrupted"))
        images = [image for output in history[job]["outputs"].values() for image in output.get("images", [])]
        return [self.base / image["type"] / image["subfolder"] / image["filename"] for image in images]

    def run(self, graph: Graph) -> list[Path]:
        return self.wait(self.queue(graph))


def executable_graph(workflow: dict[str, Any]) -> Graph:
    """One of this pack's workflows as the front end would queue it. The browser test holds the two equal."""
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    graph = {}
    for node in workflow["nodes"]:
        if node["type"] == "MarkdownNote":
            continue
        values, inputs = iter(node.get("widgets_values", [])), {}
        for slot in node["inputs"]:
            if "widget" in slot:
                inputs[slot["name"]] = next(values)
                if slot["name"] in ("seed", "noise_seed"):
                    next(values)  # What the seed does after each run.
            if slot.get("link") is not None:
                inputs[slot["name"]] = sources[slot["link"]]
        graph[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return graph
