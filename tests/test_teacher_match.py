"""An adapter notices a model that is not set up as its teacher was."""

import comfy.sd
import pytest
import tiny
from comfy_extras.nodes_model_advanced import ModelSamplingContinuousEDM, ModelSamplingDiscrete
from fewstep.adapter_file import read_adapter_info, write_adapter
from fewstep.errors import FewStepError
from fewstep.files import read_tensors
from fewstep.host.models import demo
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.teacher_match import missing_loras, prediction_of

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


def test_a_lora_that_the_teacher_had_is_missed_by_name():
    base, info = demo.load_demo(), read_adapter_info(FLASH).model_copy(update={"loras": {"style.safetensors": 0.8}})
    same, weaker = (comfy.sd.load_lora_for_models(base, None, tiny.style_lora(base), s, 0)[0] for s in (0.8, 0.3))
    assert missing_loras(same, info) is None
    assert all("style.safetensors at 0.8" in missing_loras(model, info) for model in (base, weaker))
