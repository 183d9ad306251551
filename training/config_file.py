"""Reads YAML configs and presets."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from ..errors import FewStepError
from .config import Config, parse_config
from .data.samples import Blob
from .data.text import decode, whole_characters

PRESETS = Path(__file__).resolve().parent.parent / "configs"
MAX_CONFIG_BYTES = 256 * 1024
MAX_NESTING = 16
# The escapes that programs write: a backslash, a quote, a folded line, and a character beyond ASCII.
MEANT_ESCAPE = re.compile(r'\\(?:[\\"/\s]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[a-fA-F][0-9a-fA-F])')
BARE_DRIVE = re.compile(r'"[a-zA-Z]:\\(?!\\)')
NO_SPACE = re.compile(r"^([\w-]{2,}):\xa0?([^\s:]+)[ \t\r]*$", re.MULTILINE)


def parse_yaml(text: str, origin: str, top_key: Callable[[str], str] = str) -> Any:
    """Scalars stay text for the config's own types to read, so `1e-4`, `no` and `007` mean what was typed."""
    if len(text) > MAX_CONFIG_BYTES:
        raise FewStepError(f"{origin} is over the limit of {MAX_CONFIG_BYTES // 1024} KB for a config.")
    try:
        depth = 0
        # PyYAML takes minutes over deep nesting, and aliases can make a small file expand to gigabytes.
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise FewStepError(f"{origin} nests deeper than the limit of {MAX_NESTING} levels.")
            if isinstance(event, yaml.AliasEvent):
                raise FewStepError(f"{origin} uses the YAML alias *{event.anchor}. Write the value out.")
        return _plain(yaml.compose(text, yaml.BaseLoader), text, origin, top_key)
    except yaml.YAMLError as error:
        _require_spaces(text, origin)
        raise FewStepError(
            f"{origin} is not valid YAML: {error}\n"
            "Indent with spaces, and put a Windows path or a prompt in single quotes."
        ) from None


def _require_spaces(text: str, origin: str) -> None:
    """YAML takes `lr:1e-4` for a word, and blames the next line."""
    if match := NO_SPACE.search(text):
        line = text.count("\n", 0, match.start()) + 1
        raise FewStepError(f"{origin}, line {line}: put a plain space after the colon, as in `{match[1]}: {match[2]}`.")


def _plain(node: yaml.Node | None, text: str, origin: str, read_key: Callable[[str], str] = str) -> Any:
    """Only the outermost keys go through `read_key`: those further in are the names of files."""
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, text, origin) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        values = {}
        for key_node, value in node.value:
            key = read_key(str(key_node.value))
            if key in values:
                raise FewStepError(f"{origin} sets {key} twice (line {key_node.start_mark.line + 1}). Keep one.")
            values[key] = _plain(value, text, origin)
        return values
    if not isinstance(node, yaml.ScalarNode) or (node.style is None and node.value in ("", "~", "null")):
        return None
    typed = text[node.start_mark.index : node.end_mark.index]
    if node.style == '"' and ("\\" in MEANT_ESCAPE.sub("", typed) or BARE_DRIVE.match(typed) or "\0" in node.value):
        raise FewStepError(f"{origin}: in double quotes the backslashes of {typed} are escapes. Use single quotes.")
    try:
        return whole_characters(node.value)
    except FewStepError as error:
        raise FewStepError(f"{origin}, line {node.start_mark.line + 1}: {error}.") from None


def config_key(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def parse_settings(text: str, origin: str) -> dict[str, Any]:
    values = parse_yaml(text, origin, config_key) or {}
    if not isinstance(values, dict):
        _require_spaces(text, origin)
        raise FewStepError(f"{origin} must hold `key: value` lines.")
    return values


def read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FewStepError(f"There is no config file at {path.resolve()}.")
    try:
        text = decode(Blob.of_file(path).read(MAX_CONFIG_BYTES))
    except (OSError, FewStepError) as error:
        raise FewStepError(f"{path}: {error}.") from None
    return parse_settings(text, str(path))


def build_config(values: dict[str, Any]) -> Config:
    """Lays `values` over the preset that they name. A key left empty takes its default."""
    values = {key: value for key, value in values.items() if value is not None}
    if "preset" not in values:
        return parse_config(values)
    name = str(values.pop("preset")).lower()
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
    if name not in presets:
        raise FewStepError(f"preset: must be one of {', '.join(presets)}, not {name!r}.")
    preset = read_settings(presets[name])
    if "hours" in values:
        preset.pop("steps", None)
    config = parse_config(preset | values)
    if config.method != preset["method"]:
        raise FewStepError(f"preset: {name} is for method {preset['method']}, not {config.method}.")
    # Laid over a preset, `targets` or `from_scratch` can leave some of its keys with no effect.
    preset = {key: value for key, value in preset.items() if key in config.flat() and key not in values}
    return parse_config(preset | values, preset)
