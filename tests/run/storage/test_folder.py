"""A run's folder touches nothing that it did not write."""

import pytest
import torch
from fewstep.errors import FewStepError
from fewstep.files import write_tensors
from fewstep.run.storage.folder import RunFolder, RunState


def write(folder, path, text):
    with folder.writing(path) as scratch:
        scratch.write_text(text)


def test_our_file_goes_beside_the_users_and_is_found_there_again(tmp_path):
    folder, theirs = RunFolder(tmp_path), tmp_path / "README.md"
    theirs.write_text("mine")
    for text in ("first", "second"):
        write(folder, folder.card, text)
    assert {path.name: path.read_text() for path in tmp_path.glob("*.md")} == {
        "README.md": "mine",
        "README_fewstep.md": "second",
    }
    theirs.unlink()
    assert folder.card.read_text() == "second"


def test_a_file_that_the_user_edited_is_theirs(tmp_path):
    folder = RunFolder(tmp_path)
    for edit in ("one", "two"):
        write(folder, card := folder.card, "ours")
        card.write_text(edit)
        folder.remove(card)
    write(folder, folder.card, "ours")
    assert [path.read_text() for path in sorted(tmp_path.glob("*.md"))] == ["one", "two", "ours"]


def test_an_adapter_that_differs_only_in_its_checksum_and_weights_is_not_ours(tmp_path):
    def write_adapter(path, value):
        metadata = {"fewstep": "a long fingerprint " * 5000, "fewstep_checksum": str(value)}
        write_tensors(path, {"weight": torch.tensor(value)}, metadata)

    folder = RunFolder(tmp_path)
    with folder.writing(path := folder.snapshot(1)) as scratch:
        write_adapter(scratch, 1)
    assert folder.is_own(path)
    write_adapter(path, 2)
    assert not folder.is_own(path)


def test_only_our_own_snapshots_are_listed_and_a_chosen_one_stays(tmp_path):
    folder = RunFolder(tmp_path)
    for step in (1, 2):
        write(folder, folder.snapshot(step), "ours")
    (tmp_path / "snapshots/step_0000003.safetensors").write_text("ours")
    assert folder.newest_adapter() == folder.snapshot(2)
    folder.keep(folder.snapshot(1))
    for path in tmp_path.glob("snapshots/*.safetensors"):
        folder.remove(path)
    assert sorted(path.stem for path in tmp_path.glob("snapshots/*.safetensors")) == ["step_0000001", "step_0000003"]


def test_a_claimed_folder_is_running_and_refuses_another_run(tmp_path):
    folder = RunFolder(tmp_path / "run")
    with folder.claimed():
        assert RunFolder(folder.path).state() == RunState(is_running=True)
        with pytest.raises(FewStepError, match="Another run is training"), RunFolder(folder.path).claimed():
            pass
    assert folder.state() == RunState()


def test_half_a_snapshot_that_a_kill_left_is_removed_by_the_next_run(tmp_path):
    (tmp_path / "snapshots").mkdir()
    for name in ("step_0000003.safetensors.partial", "mine.safetensors.partial"):
        (tmp_path / "snapshots" / name).touch()
    with RunFolder(tmp_path).claimed():
        assert [path.name for path in tmp_path.glob("snapshots/*")] == ["mine.safetensors.partial"]
