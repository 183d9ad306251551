"""Decides when ComfyUI may reuse the train node's last result.

ComfyUI takes a node's fingerprint before it runs, and training writes files. A fingerprint of those files would
therefore start the trainer again after each success. This one is a count, which rises when they change afterwards.
"""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

Stamps = dict[Path, int]

_results: dict[str, Stamps] = {}
_changes: Counter[str] = Counter()


def stamps(paths: Iterable[Path | str]) -> Stamps:
    return {path: _stamp(path) for path in map(Path, paths)}


def remember(name: str, files: Stamps) -> None:
    """`files` are what the run of this name read, and what it made."""
    _results[name] = files


def forget(name: str) -> None:
    """Makes ComfyUI run the node again."""
    _results.pop(name, None)
    _changes[name] += 1


def changes(name: str | None) -> int:
    """A linked name is not known yet, so it could be that of any run."""
    names = list(_results.keys() | _changes.keys()) if name is None else [name]
    for each in names:
        if each in _results and stamps(_results[each]) != _results[each]:
            forget(each)
    return sum(_changes[each] for each in names)


def _stamp(path: Path) -> int:
    files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names] or [str(path)]
    return hash(frozenset(map(_file_stamp, files)))


def _file_stamp(file: str) -> tuple[str, int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return file, status.st_size, status.st_mtime_ns
