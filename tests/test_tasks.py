"""For each task, the trainer's teacher is what ComfyUI's own conditioning nodes and sampler make of the same files."""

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
from fewstep.host.sampling import samplers
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.training import base as base_module
from fewstep.host.training import plan
from fewstep.samplers.schedule import pure_noise
from fewstep.training.generate import generate
from support import close, gradients, jumble, prompt, stock_noise, stock_sample

import nodes as stock

TASKS = {
    "inpaint-9-channels": ("inpaint", "inpaint", None),
    "inpaint-any-model": ("sd3", "inpaint", None),
    "upscale": ("x4", "upscale", None),
    "canny-controlnet": ("sd15", "canny", tiny.control_net),
    "depth-t2i-adapter": ("sd15", "depth", tiny.t2i_adapter),
    "face-concatenated": ("pix2pix", "face_swap", None),
}


def use_control(monkeypatch, folder, build):
    monkeypatch.setattr(plan, "find_file", lambda *_: folder / "data/a.txt")
    monkeypatch.setattr(base_module, "load_control", lambda *_: build())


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


@pytest.mark.parametrize("method", ["shortcut", "flash"])
@pytest.mark.parametrize("case", TASKS)
def test_the_trainer_and_the_samplers_carry_the_same_conditioning(case, method, make_training, tmp_path, monkeypatch):
    name, task, control = TASKS[case]
    files = write_pair(tmp_path / "data", [".mask", ".lowres", ".face", *[".control"] * (task == "depth")])
    settings = {
        "method": method,
        "task": task,
        "data": str(tmp_path / "data"),
        "adversarial": 1,
        "dmd": 1,
        "batch_size": 6,
    }
    if control:
        use_control(monkeypatch, tmp_path, control)
        settings["control"] = "a"
    training = make_training(name, **settings)
    assert training.trainer.update()["discriminator_gradient_norm"] > 0
    jumble(training)

    positive, negative, latent = stock_inputs(name, task, control, files)
    batch, base = training.collate([1]), tiny.build(name)
    noise = stock_noise(batch.shape).to(training.base.device)
    if "noise_mask" in latent:
        # On an epsilon model the sampler starts from the source plus noise, and noises the kept part a little less.
        top = training.net.schedule.level(torch.ones(1)).item()
        kept = top * noise + (1 - top) * batch.latents
        start = torch.lerp(
            kept,
            pure_noise(noise, torch.tensor(top)) + (1 - top) * batch.latents,
            batch.conditions[0].kept[0].to(noise),
        )
        noise = start / pure_noise(torch.ones_like(noise), torch.tensor(top))

    def inside(who, steps):
        return training.base.model.process_latent_out(
            generate(training.net, who, noise, batch.conditions, steps, training.plan.usual_guidance)
        )

    inputs = {"positive": positive, "negative": negative, "latent": latent["samples"], "mask": latent.get("noise_mask")}
    if name == "inpaint":
        inputs["latent"] = latent["samples"] = 0 * latent["samples"]
    assert close(inside("teacher", 2), stock_sample(base, batch.shape, 2, training.plan.usual_guidance, **inputs), 1e-3)
    patched = apply_adapter(base, training.export(tmp_path), 1, method)
    result = samplers.run_sampler(patched, samplers.plan_for_adapter(patched, 1), positive, latent, 0)
    assert close(inside(method, 1), result["samples"], 1e-3)


@pytest.mark.parametrize(
    ("name", "companions"), [("flux", []), ("klein", [".face"]), ("qwen", []), ("qwen_edit_2509", [".face"])]
)
def test_an_edit_is_what_the_stock_nodes_make_of_the_same_pictures(name, companions, make_training, tmp_path):
    files = write_pair(tmp_path / "data", companions)
    pictures = [files["image"], *[files["face"]] * len(companions)]
    settings = {"task": "edit", "data": str(tmp_path / "data"), "guidance": 2.5, "adversarial": 1, "dmd": 1}
    training = make_training(name, **settings, batch_size=6)
    assert training.trainer.update()["discriminator_gradient_norm"] > 0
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
        noise = stock_noise(batch.shape).to(training.base.device)
        return training.base.model.process_latent_out(generate(training.net, who, noise, batch.conditions, 2, 2.5))

    cfg, positive = 1.0 if name == "flux" else 2.5, conditioning("bag")
    assert close(inside("teacher"), stock_sample(base, batch.shape, 2, cfg, positive, conditioning("")), 1e-4)
    assert not close(inside("teacher"), stock_sample(base, batch.shape, 2, cfg, None, prompt(""), guidance=2.5), 1e-3)
    patched = apply_adapter(base, training.export(tmp_path), 1, "shortcut")
    empty = {"samples": torch.zeros(batch.shape)}
    result = samplers.run_sampler(patched, samplers.plan_for_adapter(patched, 2), positive, empty, 0)
    assert close(inside("shortcut"), result["samples"], 1e-3)


def test_edit_needs_a_model_that_takes_references_and_pictures_to_edit(make_training):
    with pytest.raises(FewStepError, match="SD3 takes no reference picture"):
        make_training("sd3", task="edit")
    with pytest.raises(FewStepError, match="needs a folder of pictures to edit.* set task: text"):
        make_training("qwen_edit_2509")
    assert make_training("qwen_edit_2509", task="text").trainer.update()["student_gradient_norm"] > 0


def test_a_controlnet_leaves_checkpointed_gradients_right(make_training, tmp_path, monkeypatch):
    write_pair(tmp_path / "data", [])
    use_control(monkeypatch, tmp_path, tiny.control_net)
    settings = {"method": "flash", "task": "canny", "control": "a", "data": str(tmp_path / "data")}
    gradients = []
    for checkpointing in (False, True):
        training = make_training("sd15", gradient_checkpointing=checkpointing, **settings)
        jumble(training)
        training.trainer.update()
        gradients.append(training.trainer.gradients["student"])
    assert close(*gradients, 1e-4)


def test_a_face_is_pasted_into_an_inpainting_models_mask(make_training, tmp_path):
    files = write_pair(tmp_path / "data", [".mask", ".face"])
    training = make_training("inpaint", task="face_swap", data=str(tmp_path / "data"))
    given, vae = training.dataset.item(1)[2]["concat_latent_image"], tiny.Vae("inpaint")
    assert torch.equal(given[..., 6:, :], vae.encode(files["image"])[..., 6:, :])
    assert torch.allclose(given[..., 2:6, 1:5], vae.encode(files["face"])[..., ::2, ::2])


@pytest.mark.parametrize(("name", "task", "key"), [("inpaint", "inpaint", "mask"), ("x4", "upscale", "concat_image")])
def test_absent_companions_are_made(name, task, key, make_training, tmp_path):
    write_pair(tmp_path / "data", [])
    training = make_training(name, task=task, data=str(tmp_path / "data"))
    assert training.dataset.item(1)[2][key].float().std() > 0.1
    assert training.trainer.update()["student_gradient_norm"] > 0


def test_a_task_that_the_model_cannot_do_is_refused(make_training):
    with pytest.raises(FewStepError, match="an inpainting model, which can learn inpaint or face_swap, not text"):
        make_training("inpaint")


@pytest.mark.parametrize("method", ["shortcut", "flash"])
def test_a_nine_channel_model_leaves_the_unmasked_area_unchanged(method, make_training, tmp_path):
    files = write_pair(tmp_path / "data", [".mask"])
    training = make_training("inpaint", method=method, task="inpaint", data=str(tmp_path / "data"))
    patched = apply_adapter(tiny.build("inpaint"), training.export(tmp_path), 1, method)
    positive, _, latent = stock.InpaintModelConditioning().encode(
        prompt(), prompt(""), files["image"], tiny.Vae("inpaint"), files["mask"][..., 0]
    )
    result = samplers.run_sampler(patched, samplers.plan_for_adapter(patched, 4), positive, latent, 0)["samples"]
    assert torch.allclose(result[..., 6:, :], latent["samples"][..., 6:, :], atol=1e-4)
    assert not close(result, latent["samples"], 0.1)


@pytest.mark.parametrize("case", [*TASKS, "edit"])
def test_each_tasks_conditioning_works_in_bf16_and_offloaded(case, make_training, tmp_path, monkeypatch):
    name, task, control = TASKS.get(case, ("flux", "edit", None))
    write_pair(tmp_path / "data", [".mask", ".lowres", ".face", ".control"] if case in TASKS else [])
    settings = {"task": task, "data": str(tmp_path / "data"), "control": "a" if control else None}
    use_control(monkeypatch, tmp_path, control)
    plain = gradients(make_training(name, **settings)).cpu()
    assert close(gradients(make_training(name, **settings, precision="bf16", offload=1)), plain, 0.2)
