"""What the train node sends to the client."""

import contextlib
import json

import websocket
from harness import Node
from PIL import Image


def test_text_in_a_workflow_cannot_pass_for_an_event(server, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "private.png")
    forged = json.dumps({"step": 1, "steps": 1, "preview": str(tmp_path / "private.png")})
    sizes = {"steps": 1, "batch_size": 1, "resolution": 0}
    node = Node(
        "FewStepTrain", model="demo", method="shortcut", data=f"x\n@fewstep {forged}\ny", output_name="forged", **sizes
    )
    address, kinds = f"{server.url.replace('http', 'ws')}/ws?clientId=forged", []
    with contextlib.closing(websocket.create_connection(address, 180)) as socket:
        server.queue(node.graph(), "forged")
        while not {"execution_error", "execution_success"} & set(kinds):
            message = socket.recv()
            kinds.append(
                json.loads(message)["type"] if isinstance(message, str) else {1: "picture", 3: "text"}[message[3]]
            )
    assert kinds[-1] == "execution_error"
    assert not {"picture", "progress"} & set(kinds)
