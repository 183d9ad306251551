"""An adapter notices a model that is not set up as its teacher was."""

import comfy.sd
import folder_paths
import pytest
import tiny
from comfy_extras.nodes_model_advanced import ModelSamplingContinuousEDM, ModelSamplingDiscrete
from fewstep.adapter_file import digest, read_adapter_info, write_adapter
from fewstep.errors import FewStepError
from fewstep.files import read_tensors
from fewstep.host.builtin import demo
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.teacher_match import describe_loras, missing_loras, prediction_of
from safetensors.torch import save_file

FLASH = demo.FOLDER / "demo_flash.safetensors"


def test_each_prediction_type_has_its_own_name():
    base = tiny.build("sd15")
    models = {
        "eps": base,
        "flow": demo.load_demo(),
        "v with zero terminal SNR": tiny.build("sdxl_v"),
        "v": ModelSamplingDiscrete().patch(base, "v_prediction", False)[0],
        "x0": ModelSamplingDiscrete().patch(base, "x0", False)[0],
        "edm": ModelSamplingContinuousEDM().patch(base, "edm", 80, 0.002)[0],
        "v on the EDM schedule": ModelSamplingContinuousEDM().patch(base, "v_prediction", 120, 0.002)[0],
    }
    assert [prediction_of(model) for model in models.values()] == list(models)


def test_another_prediction_type_is_refused(tmp_path):
    path, base = tmp_path / "a.safetensors", demo.load_demo()
    write_adapter(path, read_tensors(FLASH), read_adapter_info(FLASH).model_copy(update={"prediction": "flow"}))
    assert apply_adapter(base, path, 1, "flash").patches
    with pytest.raises(FewStepError, match="predicts flow, and this one predicts eps"):
        apply_adapter(ModelSamplingDiscrete().patch(base, "eps", False)[0], path, 1, "flash")


def test_a_lora_that_the_teacher_had_is_missed_by_name_though_the_adapter_holds_none(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", ([str(tmp_path)], {".safetensors"}))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    base, path = demo.load_demo(), tmp_path / "adapter.sft"
    style = tiny.style_lora(base)
    other = {key: value.flip(0) if value.ndim else value for key, value in style.items()}
    save_file(style, tmp_path / "style.safetensors")
    secrets = {"loras": describe_loras({"style.safetensors": 0.8}), "negative_prompt": "my secret"}
    write_adapter(path, read_tensors(FLASH), read_adapter_info(FLASH).model_copy(update=secrets))
    assert b"style" not in path.read_bytes()
    assert b"my secret" not in path.read_bytes()
    info = read_adapter_info(path)
    assert info.negative_digest == digest("my secret")

    def note(lora, strength):
        return missing_loras(comfy.sd.load_lora_for_models(base, None, lora, strength, 0)[0], info)

    assert note(style, 0.8) is None
    assert note(style, 0.3) == "Trained with style.safetensors at 0.8, here 0.3."
    assert all("style.safetensors at 0.8, which is not loaded" in note(*wrong) for wrong in ((style, 0), (other, 0.8)))
    (tmp_path / "style.safetensors").rename(tmp_path / "renamed.safetensors")
    folder_paths.filename_list_cache.clear()
    assert note(style, 0.8) is None
    assert "not in models/loras at 0.8" in note(other, 0.8)
