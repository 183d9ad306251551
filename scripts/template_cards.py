"""Makes the picture on each template's card: python scripts/template_cards.py [NAME ...] [--comfyui PATH]

A demo that needs no training shows its own output. Any other template shows a drawing of its graph.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from comfy_server import PACK, ComfyServer, executable_graph, server_command
from PIL import Image, ImageDraw, ImageFont, ImageOps

SIDE = 512
GROUND, OURS, OTHERS, WIRE, INK = "#1c1d22", "#b4571c", "#3b3e48", "#8b93a7", "#f2f2f2"
BOX_HEIGHT, MARGIN = 50, 14

Workflow = dict[str, Any]


def can_run(name: str, workflow: Workflow) -> bool:
    nodes = executable_graph(workflow).values()
    adapters = [node["inputs"]["adapter"] for node in nodes if "adapter" in node["inputs"]]
    return name.startswith("demo_") and all((PACK / "demo" / str(adapter)).is_file() for adapter in adapters)


def contact_sheet(paths: list[Path]) -> Image.Image:
    """The outputs in the grid that comes nearest to a square."""
    pictures = [Image.open(path) for path in paths]
    width, height = (side + 4 for side in pictures[0].size)
    columns = min(range(1, len(paths) + 1), key=lambda count: max(count * width, -(-len(paths) // count) * height))
    sheet = Image.new("RGB", (columns * width, -(-len(paths) // columns) * height), GROUND)
    for number, picture in enumerate(pictures):
        sheet.paste(picture, (number % columns * width + 2, number // columns * height + 2))
    return ImageOps.pad(sheet, (SIDE, SIDE), Image.Resampling.BOX, GROUND)


def graph_drawing(workflow: Workflow) -> Image.Image:
    """From top to bottom, with each node under those that feed it."""
    nodes = [node for node in workflow["nodes"] if node["type"] != "MarkdownNote"]

    def depth(node: int) -> int:
        return max((depth(source) + 1 for _, source, _, target, *_ in workflow["links"] if target == node), default=0)

    rows = [[node for node in nodes if depth(node["id"]) == level] for level in range(len(nodes))]
    rows = [row[start : start + 5] for row in rows for start in range(0, len(row), 5)]
    span, places = SIDE - 2 * MARGIN, {}
    for level, row in enumerate(rows):
        for index, node in enumerate(row):
            middle = MARGIN + span * (index + 0.5) / len(row), MARGIN + span * (level + 0.5) / len(rows)
            places[node["id"]] = *middle, min(100, span / len(row) / 2 - 4)
    picture = Image.new("RGB", (2 * SIDE, 2 * SIDE), GROUND)
    pen = ImageDraw.Draw(picture)
    for _, source, _, target, *_ in workflow["links"]:
        pen.line([2 * value for end in (source, target) for value in places[end][:2]], WIRE, 3)
    height = min(BOX_HEIGHT, span / len(rows) - 8)
    for node in nodes:
        x, y, reach = (2 * value for value in places[node["id"]])
        colour = OURS if node["type"].startswith("FewStep") else OTHERS
        pen.rounded_rectangle((x - reach, y - height, x + reach, y + height), 16, colour)
        words = node.get("title") or re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", " ", node["type"])
        size = min(32 if reach > 130 else 25, int(0.8 * height))
        lines = textwrap.wrap(
            words.replace("Few Step", "FewStep"), int(3.4 * reach / size), max_lines=3, placeholder=""
        )
        pen.text((x, y), "\n".join(lines), INK, ImageFont.load_default(size), "mm", align="center")
    return picture.reduce(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: every template")
    parser.add_argument("--comfyui", type=Path, default=PACK / ".comfyui")
    arguments = parser.parse_args()
    paths = [PACK / f"workflows/{name}.json" for name in arguments.names] or sorted(PACK.glob("workflows/*.json"))
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        (base / "input").mkdir()
        shutil.copy(arguments.comfyui / "input/example.png", base / "input")
        with ComfyServer(server_command(sys.executable, arguments.comfyui, base, has_gpu=False), base) as server:
            for path in paths:
                workflow = json.loads(path.read_text(encoding="utf-8"))
                runs = can_run(path.stem, workflow)
                card = contact_sheet(server.run(executable_graph(workflow))) if runs else graph_drawing(workflow)
                card.save(path.with_suffix(".jpg"), quality=80, optimize=True)
                print(f"{path.stem}: {'its output' if runs else 'its graph'}")


if __name__ == "__main__":
    main()
