"""Reads YAML configs and presets."""

from pathlib import Path
from typing import Any

import yaml

from ..errors import FewStepError
from .config import Config, parse_config
from .data.text import decode

PRESETS = Path(__file__).resolve().parent.parent / "configs"
MAX_CONFIG_BYTES = 256 * 1024
MAX_NESTING = 16


def parse_yaml(text: str, origin: str) -> Any:
    """Scalars stay text for the config's own types to read, so `1e-4`, `no` and `007` mean what was typed."""
    if len(text) > MAX_CONFIG_BYTES:
        raise FewStepError(f"{origin} is over the limit of {MAX_CONFIG_BYTES // 1024} KB for a config.")
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise FewStepError(f"{origin} nests deeper than the limit of {MAX_NESTING} levels.")
            if isinstance(event, yaml.AliasEvent):
                raise FewStepError(f"{origin} uses the YAML alias *{event.anchor}. Write the value out.")
        return _plain(yaml.compose(text, yaml.BaseLoader), text, origin)
    except yaml.YAMLError as error:
        raise FewStepError(
            f"{origin} is not valid YAML: {error}\nIndent with spaces, and put a Windows path in single quotes or none."
        ) from None


def _plain(node: yaml.Node | None, text: str, origin: str) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, text, origin) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        values = {}
        for key_node, value in node.value:
            key = config_key(str(key_node.value))
            if key in values:
                raise FewStepError(f"{origin} sets {key} twice (line {key_node.start_mark.line + 1}). Keep one.")
            values[key] = _plain(value, text, origin)
        return values
    if not isinstance(node, yaml.ScalarNode) or (node.style is None and node.value in ("", "~", "null")):
        return None
    if node.style == '"' and any(character in node.value for character in "\0\a\b\t\n\v\f\r\x1b\x85\u2028\u2029"):
        typed = text[node.start_mark.index : node.end_mark.index]
        raise FewStepError(f"{origin}: in double quotes the backslashes of {typed} are escapes. Use single quotes.")
    return node.value


def config_key(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def parse_settings(text: str, origin: str) -> dict[str, Any]:
    values = parse_yaml(text, origin) or {}
    if not isinstance(values, dict):
        raise FewStepError(f"{origin} must hold `key: value` lines.")
    return values


def read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FewStepError(f"There is no config file at {path.resolve()}.")
    with path.open("rb") as file:
        return parse_settings(decode(file.read(4 * MAX_CONFIG_BYTES + 4)), str(path))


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
    config = parse_config(preset | values)
    if config.method != preset["method"]:
        raise FewStepError(f"preset: {name} is for method {preset['method']}, not {config.method}.")
    return config
