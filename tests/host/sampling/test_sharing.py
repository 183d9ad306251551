"""What is written for people who take an adapter elsewhere: the model card, and the settings on it and in the docs."""

import pytest
import tiny
import torch
import yaml
from fewstep.adapter_file import read_adapter_info, write_adapter
from fewstep.files import ADAPTER_NAME, read_tensors
from fewstep.host.builtin import demo
from fewstep.host.models.families import family_of
from fewstep.host.models.model_schedule import schedule_of
from fewstep.host.sampling.elsewhere import plain_lora_steps, usage_hint
from fewstep.host.sampling.model_card import model_card
from fewstep.host.sampling.teacher_match import prediction_of
from fewstep.samplers.placement import Placement
from random_adapters import LOWERED

FLASH = demo.FOLDER / "demo_flash.safetensors"


def info_for(model, placement=LOWERED["flash"]):
    values = {"family": family_of(model).name, "placement": placement, "prediction": prediction_of(model)}
    return read_adapter_info(FLASH).model_copy(update=values)


@pytest.mark.parametrize("name", ["sd15", "sdxl", "sdxl_v", "pixart_alpha", "pixart_sigma", "x4"])
def test_the_sigmas_are_those_at_which_our_loader_calls_the_model(name):
    model = tiny.build(name)
    info, schedule = info_for(model), schedule_of(model.model.model_sampling)
    sigmas = schedule.to_sigma(schedule.level(info.placement.positions(2))).clamp(max=info.placement.max_sigma)
    assert torch.allclose(plain_lora_steps(info, 2)[0], sigmas.float(), rtol=1e-3)


def test_the_hint_names_what_an_adapter_needs_and_nothing_else():
    sdxl = tiny.build("sdxl")
    plain = info_for(sdxl, Placement())
    assert "sigma" not in usage_hint(plain)
    assert "| 2 | 4, 1.448, 0 | [744, 467] |" in usage_hint(info_for(sdxl))
    assert "FewStep Custom Sampler" in usage_hint(info_for(sdxl).model_copy(update={"prediction": "edm"}))
    special = usage_hint(plain.model_copy(update={"span": (0.6, 0), "distilled": {"key": "CFGNorm"}}))
    assert "from 0.60 to 0.00" in special
    assert "CFGNorm" in special


def test_the_card_shows_the_settings_and_the_picture_but_no_folder(tmp_path):
    info = info_for(tiny.build("sdxl")).model_copy(
        update={"negative_prompt": "a/b ```\n<img src=x> é", "private": False}
    )
    write_adapter(tmp_path / ADAPTER_NAME, read_tensors(FLASH), info)
    settings = {"model": "C:\\Users\\ann\\xl.safetensors", "loras": {"/home/ann/ink.safetensors": 0.8}, "rank": 8}
    settings |= {"data": "/home/ann/photos", "negative_prompt": info.negative_prompt}
    card = model_card(tmp_path / ADAPTER_NAME, settings, "comparison.png")
    assert "flash" in yaml.safe_load(card.split("---\n")[1])["tags"]
    assert usage_hint(info) in card
    assert "](comparison.png)" in card
    shown = yaml.safe_load(card.split("```")[1].removeprefix("yaml"))
    assert shown == {"model": "xl.safetensors", "loras": {"ink.safetensors": 0.8}, "rank": 8}
    assert "<img" in card.split("````")[1]
    assert "ann" not in card

    write_adapter(tmp_path / ADAPTER_NAME, read_tensors(FLASH), info.model_copy(update={"private": True}))
    card = model_card(tmp_path / ADAPTER_NAME, settings, "comparison.png")
    assert "rank: 8" in card
    assert not [word for word in ("xl.safe", "ink.", "<img", "comparison.png") if word in card]
