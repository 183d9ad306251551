"""Reads the rows of a metadata.jsonl or metadata.csv file."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import FewStepError
from .text import decode

FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "path")
CAPTION_COLUMNS = ("text", "caption", "prompt")


def lower_keys(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise FewStepError("expected a JSON object")
    return {"_".join(str(key).lower().split()): value for key, value in row.items()}


def column(row: dict[str, Any], names: tuple[str, ...]) -> str:
    return next((str(row[name]).strip() for name in names if row.get(name) not in (None, "")), "")


def table_rows(path: Path, problems: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = io.StringIO(decode(path.read_bytes()), newline=None)
    if path.suffix.lower() == ".jsonl":
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield number, lower_keys(json.loads(line))
            except (ValueError, RecursionError) as error:
                problems.append(f"{path}, line {number}: {error}")
        return
    # The header is the first line that names a file column, and the separator is the one that reveals it.
    for header_line, line in enumerate(lines, 1):
        for separator in ",;\t|":
            cells = next(csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True), [])
            header = ["_".join(cell.lower().split()) for cell in cells]
            if len(header) > 1 and set(header) & set(FILE_COLUMNS):
                yield from _csv_rows(path, lines, header, separator, header_line, problems)
                return
    problems.append(f"{path}: no header with a file column ({', '.join(FILE_COLUMNS)}) and a caption column")


def _csv_rows(
    path: Path, lines: Iterator[str], header: list[str], separator: str, header_line: int, problems: list[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            number = header_line + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                problems.append(f"{path}, line {number}: more cells than columns. Put the caption in quotes")
            elif any(cell.strip() for cell in cells):
                yield number, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        problems.append(f"{path}, line {header_line + reader.line_num}: {error}. Check its quotes")
