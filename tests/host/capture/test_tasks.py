"""For each task, the trainer's teacher is what ComfyUI's own conditioning nodes and sampler make of the same files."""

import comfy.controlnet
import pytest
import tiny
import torch
from comfy_extras.nodes_canny import Canny
from comfy_extras.nodes_edit_model import ReferenceLatent
from comfy_extras.nodes_ip2p import InstructPixToPixConditioning
from comfy_extras.nodes_qwen import TextEncodeQwenImageEdit, TextEncodeQwenImageEditPlus
from comfy_extras.nodes_sdupscale import SD_4XUpscale_Conditioning
from data_folders import write_pair
from fewstep.errors import FewStepError
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.own_samplers import plan_for_adapter, run_sampler
from support import close, exported, gradients, in_trainer, jumble, prompt, stock_sample, sweep

import nodes as stock

TASKS = {
    "inpaint-9-channels": ("inpaint", "inpaint", None),
    "inpaint-any-model": ("sd3", "inpaint", None),
    "upscale": ("x4", "upscale", None),
    "canny-controlnet": ("sd15", "canny", tiny.control_net),
    "depth-t2i-adapter": ("sd15", "depth", tiny.t2i_adapter),
    "face-concatenated": ("pix2pix", "face_swap", None),
}
EVERY_TERM = {"adversarial": 1, "dmd": 1, "batch_size": 4, "teacher_steps": 2, "gradient_checkpointing": False}
EVERY_TERM |= {"for_steps": [1, 2]}


def use_control(monkeypatch, folder, build):
    """The key for a file that ComfyUI's loader takes for this ControlNet, or for none."""
    monkeypatch.setattr(comfy.controlnet, "load_controlnet", lambda *_: build())
    return {"control": str(tiny.write_stand_in("sd20", folder))} if build else {}


def stock_inputs(name, task, control, files):
    """Positive, negative and latent from the core nodes that a workflow would use."""
    vae, conds, mask = tiny.Vae(name), (prompt(), prompt("")), files["mask"][..., 0]
    if name == "inpaint":
        return stock.InpaintModelConditioning().encode(*conds, files["image"], vae, mask, noise_mask=False)
    if task == "upscale":
        return SD_4XUpscale_Conditioning.execute(files["lowres"], *conds, 4.0, 0.0).result
    if control:
        hint = Canny.execute(files["image"], 0.4, 0.8).result[0] if task == "canny" else files["control"]
        conds = stock.ControlNetApplyAdvanced().apply_controlnet(*conds, control(), hint, 1.0, 0.0, 1.0)
        return *conds, {"samples": torch.zeros(1, 4, 8, 8)}
    if task == "face_swap":
        conds = InstructPixToPixConditioning.execute(*conds, files["face"], vae).result[:2]
    return *conds, stock.SetLatentNoiseMask().set_mask({"samples": vae.encode(files["image"])}, mask)[0]


@pytest.mark.parametrize("method", sweep(["shortcut", "flash"], "flash"))
@pytest.mark.parametrize("case", sweep(TASKS, "inpaint-any-model", "upscale", "canny-controlnet"))
def test_the_trainer_and_the_samplers_carry_the_same_conditioning(case, method, make_training, tmp_path, monkeypatch):
    name, task, control = TASKS[case]
    files = write_pair(tmp_path / "data", [".mask", ".lowres", ".face", *[".control"] * (task == "depth")])
    settings = {"method": method, "task": task, "data": str(tmp_path / "data")} | EVERY_TERM
    training = make_training(name, **settings, **use_control(monkeypatch, tmp_path, control))
    assert training.trainer.descend()["discriminator_gradient_norm"] > 0
    jumble(training)

    positive, negative, latent = stock_inputs(name, task, control, files)
    base, guidance = tiny.build(name), training.plan.usual_guidance
    inputs = {"positive": positive, "negative": negative, "latent": latent["samples"], "mask": latent.get("noise_mask")}
    expected = stock_sample(base, latent["samples"].shape, 2, guidance, **inputs)
    # Outside a mask, ComfyUI gives an epsilon model 0.2% less noise than its own start has. The trainer does not.
    tolerance = 5e-3 if case == "face-concatenated" else 1e-3
    assert close(in_trainer(training, "teacher", 2, guidance), expected, tolerance)
    patched = apply_adapter(base, exported(training, tmp_path), 1, method)
    result = run_sampler(patched, plan_for_adapter(patched, 1), positive, latent, 0)
    assert close(in_trainer(training, method, 1, guidance), result["samples"], tolerance)


@pytest.mark.parametrize("name", sweep(["flux", "klein", "qwen", "qwen_edit_2509"], "qwen_edit_2509"))
def test_an_edit_is_what_the_stock_nodes_make_of_the_same_pictures(name, make_training, tmp_path):
    companions = [".face"] if name in ("klein", "qwen_edit_2509") else []
    files = write_pair(tmp_path / "data", companions)
    pictures = [files["image"], *[files["face"]] * len(companions)]
    settings = {"task": "edit", "data": str(tmp_path / "data"), "guidance": 2.5}
    training = make_training(name, **settings, **EVERY_TERM)
    assert training.trainer.descend()["discriminator_gradient_norm"] > 0
    jumble(training)

    def conditioning(text):
        made = prompt(text, **({"guidance": 2.5} if name == "flux" else {}))
        if name == "qwen":
            made = TextEncodeQwenImageEdit.execute(tiny.Clip(), text, None, *pictures)[0]
        elif name == "qwen_edit_2509":
            made = TextEncodeQwenImageEditPlus.execute(tiny.Clip(), text, None, *pictures)[0]
        for picture in pictures:
            made = ReferenceLatent.execute(made, {"samples": tiny.Vae(name).encode(picture)})[0]
        return made

    batch, base = training.collate([1]), tiny.build(name)
    assert batch.latents is None

    def inside(who):
        return in_trainer(training, who, 2, 2.5)

    cfg, positive = 1.0 if name == "flux" else 2.5, conditioning("bag")
    assert close(inside("teacher"), stock_sample(base, batch.shape, 2, cfg, positive, conditioning("")), 1e-4)
    assert not close(inside("teacher"), stock_sample(base, batch.shape, 2, cfg, None, prompt(""), guidance=2.5), 1e-3)
    patched = apply_adapter(base, exported(training, tmp_path), 1, "shortcut")
    empty = {"samples": torch.zeros(batch.shape)}
    result = run_sampler(patched, plan_for_adapter(patched, 2), positive, empty, 0)
    assert close(inside("shortcut"), result["samples"], 1e-3)


def test_edit_needs_a_model_that_takes_references_and_pictures_to_edit(make_training):
    with pytest.raises(FewStepError, match="SD3 takes no reference picture"):
        make_training("sd3", task="edit")
    with pytest.raises(FewStepError, match="needs a folder of pictures to edit.* set task: text"):
        make_training("qwen_edit_2509")
    assert make_training("qwen_edit_2509", task="text").trainer.descend()["student_gradient_norm"] > 0


def test_a_controlnet_leaves_checkpointed_gradients_right(make_training, tmp_path, monkeypatch):
    write_pair(tmp_path / "data", [])
    settings = {"method": "flash", "task": "canny", "data": str(tmp_path / "data")}
    training = make_training("sd15", **settings, **use_control(monkeypatch, tmp_path, tiny.control_net))
    checkpointed = gradients(training)
    training.net.blocks.checkpointing = False
    assert close(checkpointed, gradients(training).cpu(), 1e-4)


def conditioning_of(training):
    return training.collate([1]).conditions[0].example.guider.original_conds["positive"][0]


def test_a_face_is_pasted_into_an_inpainting_models_mask(make_training, tmp_path):
    files = write_pair(tmp_path / "data", [".mask", ".face"])
    training = make_training("inpaint", task="face_swap", data=str(tmp_path / "data"))
    given, vae = conditioning_of(training)["concat_latent_image"], tiny.Vae("inpaint")
    assert torch.equal(given[..., 6:, :], vae.encode(files["image"])[..., 6:, :])
    assert torch.allclose(given[..., 2:6, 1:5], vae.encode(files["face"])[..., ::2, ::2])


@pytest.mark.parametrize(
    ("name", "task", "key"), [("inpaint", "inpaint", "concat_mask"), ("x4", "upscale", "concat_image")]
)
def test_absent_companions_are_made(name, task, key, make_training, tmp_path):
    write_pair(tmp_path / "data", [])
    training = make_training(name, task=task, data=str(tmp_path / "data"))
    assert conditioning_of(training)[key].float().std() > 0.1
    assert training.trainer.descend()["student_gradient_norm"] > 0


def test_a_task_that_the_model_cannot_do_is_refused(make_training):
    with pytest.raises(FewStepError, match="an inpainting model, which can learn inpaint or face_swap, not text"):
        make_training("inpaint")


@pytest.mark.parametrize("method", ["shortcut", "flash"])
def test_a_nine_channel_model_leaves_the_unmasked_area_unchanged(method, make_training, tmp_path):
    files = write_pair(tmp_path / "data", [".mask"])
    training = make_training("inpaint", method=method, task="inpaint", data=str(tmp_path / "data"))
    patched = apply_adapter(tiny.build("inpaint"), exported(training, tmp_path), 1, method)
    positive, _, latent = stock.InpaintModelConditioning().encode(
        prompt(), prompt(""), files["image"], tiny.Vae("inpaint"), files["mask"][..., 0]
    )
    result = run_sampler(patched, plan_for_adapter(patched, 4), positive, latent, 0)["samples"]
    assert torch.allclose(result[..., 6:, :], latent["samples"][..., 6:, :], atol=1e-4)
    assert not close(result, latent["samples"], 0.1)


@pytest.mark.parametrize("case", sweep([*TASKS, "edit"], "edit"))
def test_each_tasks_conditioning_works_in_bf16_and_offloaded(case, make_training, tmp_path, monkeypatch):
    name, task, control = TASKS.get(case, ("flux", "edit", None))
    write_pair(tmp_path / "data", [".mask", ".lowres", ".face", ".control"] if case in TASKS else [])
    settings = {"task": task, "data": str(tmp_path / "data")} | use_control(monkeypatch, tmp_path, control)
    plain = gradients(make_training(name, **settings)).cpu()
    assert close(gradients(make_training(name, **settings, precision="bf16", offload=1)), plain, 0.2)
