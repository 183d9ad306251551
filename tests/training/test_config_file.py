"""A value in a config is what was typed, or the config is refused."""

import json

import pytest
import yaml
from fewstep.errors import FewStepError
from fewstep.training.config_file import parse_settings, read_settings


@pytest.mark.parametrize("path", [r"D:\_runs", r"D:\x64", r"D:\xab", r"D:\ new", r"\\nas\_runs", r"out\x86", r"a\Nice"])
def test_a_windows_path_in_double_quotes_is_never_changed(path):
    with pytest.raises(FewStepError, match="Use single quotes"):
        parse_settings(f'output: "{path}"', "config")
    assert parse_settings(f"output: '{path}'", "config") == {"output": path}


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_what_a_program_wrote_reads_back(dump):
    settings = {"output": "D:\\_runs\\Zoë", "negative_prompt": 'a "猫" 🙂 ' * 20 + "end"}
    assert parse_settings(dump(settings), "config") == settings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'negative_prompt: "\\ud83d"', "line 1: .*half an emoji"),
        (b"rank: 4\r\nlr:1e-4\r\nsteps: 2", "line 2: put a plain space after the colon, as in `lr: 1e-4`"),
        ("lr:\xa01\nrank: 4".encode(), "line 1: put a plain space"),
        (b"lr:1e-4", "line 1: put a plain space"),
        ("data: картинки".encode("cp1251"), "run.yaml: .*Save it as UTF-8"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    (tmp_path / "run.yaml").write_bytes(content)
    with pytest.raises(FewStepError, match=message):
        read_settings(tmp_path / "run.yaml")


def test_file_names_used_as_keys_keep_their_spelling():
    assert parse_settings("LoRAs: {My-Style.safetensors: 1}", "config") == {"loras": {"My-Style.safetensors": "1"}}
