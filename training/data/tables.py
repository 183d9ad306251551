"""Reads the rows of a CSV, TSV, JSONL or JSON file."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import FewStepError
from .samples import Blob, Findings
from .text import MAX_LIST_BYTES, decode, tidy

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
FILE_COLUMNS = ("file_name", "filename", "file", "image", "image_path", "path")
CAPTION_COLUMNS = ("text", "caption", "prompt", "texts", "captions", "prompts", "positive_prompt", "positive")
MAX_TITLE_LINES = 1000
# In a table of one column, commas belong to the prompt.
NO_SEPARATOR = "\x1f"
# The code fence around a table that was pasted from a chat.
FENCE = re.compile(r"\s*```\w*\s*")
# A spreadsheet's row of sums, with its cells joined by spaces.
TOTAL = re.compile(r"\s*(grand |sub)?totals?\b[\W\d]*(\d (prompts|images|rows|items)\W*)?", re.IGNORECASE)

TableRow = dict[str, Any]
Rows = Iterator[tuple[str, TableRow]]


def _column_name(name: object) -> str:
    return "_".join(str(name).lower().split())


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " if "\n" in text else ""
        raise FewStepError(f"not valid JSON at {place}column {error.colno}: {error.msg}") from None


def lower_keys(row: Any) -> TableRow:
    if not isinstance(row, dict):
        raise FewStepError("expected a JSON object")
    return {_column_name(key): value for key, value in row.items()}


def _cell(row: TableRow, names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) not in (None, "", [])), "")


def column(row: TableRow, names: tuple[str, ...]) -> str:
    return str(_cell(row, names)).strip()


def captions_of(row: TableRow) -> list[str]:
    """A cell holds one caption, or a list of them."""
    cell = _cell(row, CAPTION_COLUMNS)
    values = [value for value in (cell if isinstance(cell, list) else [cell]) if value is not None]
    if any(isinstance(value, dict | list) for value in values):
        raise FewStepError("a caption must be text, or a list of texts")
    return [caption for value in values if (caption := tidy(str(value)))]


def table_rows(path: Path, findings: Findings, keeps_footers: bool) -> Rows:
    """Each row, after the place that a message should name. Runs of formats 1 to 3 trained on footers too."""
    text = decode(Blob.of_file(path).read(MAX_LIST_BYTES))
    lines = ["\n" if FENCE.fullmatch(line) and not keeps_footers else line for line in io.StringIO(text, newline=None)]
    if path.suffix.lower() == ".json":
        for number, entry in enumerate(_json_entries("".join(lines)), 1):
            with findings.blaming(place := f"{path}, entry {number}"):
                yield place, _json_row(entry)
    elif path.suffix.lower() == ".jsonl":
        for number, line in enumerate(lines, 1):
            with findings.blaming(place := f"{path}, line {number}"):
                if line.strip():
                    yield place, _json_row(parse_json(line.strip()))
    else:
        for place, row in _csv_rows(path, lines, findings):
            if TOTAL.fullmatch(" ".join(row.values())) and not keeps_footers:
                findings.skipped.append(place)
            else:
                yield place, row


def _json_row(entry: Any) -> TableRow:
    return {"prompt": entry} if isinstance(entry, str) else lower_keys(entry)


def _json_entries(text: str) -> list[Any]:
    document = parse_json(text)
    entries = _cell(lower_keys(document), ("annotations", "prompts")) if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise FewStepError("expected a list of prompts or of rows, or COCO's caption file with its `annotations`")
    return entries


def _headers(lines: list[str]) -> Iterator[tuple[int, list[str], str]]:
    """Each line that names a column of ours, with its number and the separator that reveals the name."""
    for number, line in enumerate(lines, 1):
        for separator in ",;\t|" + NO_SEPARATOR:
            cells = next(csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True), [])
            header = [_column_name(cell) for cell in cells]
            known = CAPTION_COLUMNS if separator == NO_SEPARATOR else FILE_COLUMNS + CAPTION_COLUMNS
            if (len(header) > 1 or separator == NO_SEPARATOR) and set(header) & set(known):
                yield number, header, separator


def _quoting(lines: list[str], separator: str) -> Any:
    """Spreadsheets quote a TSV's cells as they do a CSV's. Other writers leave a quote mark as it is."""
    try:
        sum(1 for _ in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return csv.QUOTE_NONE if separator in ("\t", NO_SEPARATOR) else csv.QUOTE_MINIMAL
    return csv.QUOTE_MINIMAL


def _csv_rows(path: Path, lines: list[str], findings: Findings) -> Rows:
    if not (headers := list(_headers(lines[:MAX_TITLE_LINES]))):
        raise FewStepError(
            f"no header names a caption column ({', '.join(CAPTION_COLUMNS[:3])}) "
            f"and, for images, a file column ({', '.join(FILE_COLUMNS)})"
        )
    # A title above the table may hold one of the names, but hardly both.
    full = (found for found in headers if set(found[1]) & {*FILE_COLUMNS} and set(found[1]) & {*CAPTION_COLUMNS})
    header_line, header, separator = next(full, headers[0])
    lines = lines[header_line:]
    reader = csv.reader(
        lines, delimiter=separator, skipinitialspace=True, strict=True, quoting=_quoting(lines, separator)
    )
    try:
        for cells in reader:
            place = f"{path}, line {header_line + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                findings.problems.append(f"{place}: more cells than columns. Put the caption in quotes")
            elif any(cell.strip() for cell in cells):
                yield place, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        findings.problems.append(f"{path}, line {header_line + reader.line_num}: {error}. Check its quotes")
