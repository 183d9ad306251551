"""What is written for people who take an adapter elsewhere: the model card, and the settings on it and in the docs."""

import pytest
import tiny
import torch
import yaml
from fewstep.adapter_file import read_adapter_info, write_adapter
from fewstep.files import ADAPTER_NAME, PICTURE_NAME, read_tensors
from fewstep.host.models import demo
from fewstep.host.models.families import family_of
from fewstep.host.models.model_schedule import placement_for, schedule_of
from fewstep.host.sampling.elsewhere import plain_lora_steps, settings_table
from fewstep.host.sampling.model_card import write_model_card
from fewstep.host.sampling.teacher_match import prediction_of
from harness import ROOT
from support import FAMILIES

FLASH = demo.FOLDER / "demo_flash.safetensors"


def info_for(model):
    placement = placement_for(model.model.model_sampling, "flash")
    values = {"family": family_of(model).name, "placement": placement, "prediction": prediction_of(model)}
    return read_adapter_info(FLASH).model_copy(update=values)


@pytest.mark.parametrize("name", [*FAMILIES, "x4"])
def test_the_sigmas_are_those_at_which_our_loader_calls_the_model(name):
    model = tiny.build(name)
    info, schedule = info_for(model), schedule_of(model.model.model_sampling)
    sigmas = schedule.to_sigma(schedule.level(info.placement.positions(2))).clamp(max=info.placement.reach or torch.inf)
    assert plain_lora_steps(info, 2).sigmas == pytest.approx(sigmas.tolist(), rel=1e-3)


def test_the_docs_give_the_settings_of_todays_placement():
    table = settings_table(info_for(tiny.build("sdxl")))
    assert table == settings_table(info_for(tiny.build("sd15")))
    assert table in (ROOT / "docs/using.md").read_text(), f"Put this table in docs/using.md:\n{table}"


def test_the_card_shows_the_settings_and_the_picture_but_no_folder(tmp_path):
    info = info_for(tiny.build("sdxl")).model_copy(update={"negative_prompt": "a/b ```\n<img src=x> é"})
    write_adapter(tmp_path / ADAPTER_NAME, read_tensors(FLASH), info)
    (tmp_path / PICTURE_NAME).touch()
    settings = {"model": "C:\\Users\\ann\\xl.safetensors", "loras": {"/home/ann/ink.safetensors": 0.8}, "rank": 8}
    settings |= {"data": "/home/ann/photos", "negative_prompt": info.negative_prompt}
    card = write_model_card(tmp_path, settings).read_text(encoding="utf-8")
    assert "flash" in yaml.safe_load(card.split("---\n")[1])["tags"]
    assert settings_table(info) in card
    assert f"]({PICTURE_NAME})" in card
    shown = yaml.safe_load(card.split("```")[1].removeprefix("yaml"))
    assert shown == {"model": "xl.safetensors", "loras": {"ink.safetensors": 0.8}, "rank": 8}
    assert "<img" in card.split("````")[1]
    assert "ann" not in card
