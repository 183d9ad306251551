"""A run's folder holds its lists of prompts, so it goes on elsewhere."""

import shutil
from pathlib import Path

import pytest
from fewstep.run.storage.folder import RunFolder
from fewstep.run.storage.moving import record_needs, recorded_settings


@pytest.mark.parametrize("name", ["prompts.txt", "Prompts.txt", "held.txt"])
def test_data_and_validation_stay_apart_through_two_moves(name, tmp_path):
    home = tmp_path / "0"
    lists = {"data": home / "train/prompts.txt", "validation": home / "val" / name}
    for key, path in lists.items():
        path.parent.mkdir(parents=True)
        path.write_text(key)
    (home / "run").mkdir()
    settings = {key: str(path) for key, path in lists.items()}
    for machine in ("1", "2"):
        record_needs(RunFolder(home / "run"), settings, {}, [])
        shutil.copytree(home / "run", tmp_path / machine / "run")
        shutil.rmtree(home)
        home = tmp_path / machine
        settings = recorded_settings(home / "run")
        assert [Path(settings[key]).read_text() for key in lists] == list(lists)
        assert len({path.name.casefold() for path in (home / "run/run_inputs").iterdir()}) == 2
