"""Graphs whose nodes come from a custom pack: bundles, all-in-one nodes, lists of LoRAs, patches and guiders."""

import shutil
import sys

import folder_paths
import pytest
import tiny
import torch
from fewstep.errors import FewStepError
from fewstep.host.capture.choice import choose_sampler
from fewstep.host.capture.shorthand import Source
from fewstep.host.capture.teacher import Teacher
from fewstep.host.patches import differentiable_kernels
from graphs import ksampler, saved_png, saving, stock_result, teachers_result, text
from harness import ROOT, Node
from safetensors.torch import save_file
from support import close, stock_noise

SD3 = Node("CheckpointLoaderSimple", ckpt_name="sd3.safetensors")


@pytest.fixture(scope="module")
def pack(models):
    (models / "custom_nodes").mkdir()
    save_file(tiny.style_lora(tiny.build("sd3")), models / "loras/style.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(folder_paths.folder_names_and_paths, "custom_nodes", ([str(models / "custom_nodes")], set()))
        yield shutil.copy(ROOT / "tests/helpers/small_pack.py", models / "custom_nodes")


@pytest.fixture
def train_on(pack, open_training, tmp_path, monkeypatch):
    """With every check but that of denoising, which random weights fail."""
    monkeypatch.setattr("fewstep.run.setup.checks.denoising_problem", lambda *_: None)

    def train(sampler, vae=SD3[2], **keys):
        return open_training(workflow=saved_png(tmp_path, saving(sampler, vae)), check_teacher=True, **keys)

    return train


def styled(model):
    return Node("LoraLoaderModelOnly", model=model, lora_name="style.safetensors", strength_model=0.5)


def all_in_one(positive="coat"):
    loader = Node("AllInOneLoader", file="sd3.safetensors", positive=positive, negative="blurry", side=64)
    inputs = {"positive": loader[1], "negative": loader[2], "latent_image": loader[3], "optional_vae": loader[4]}
    return Node("AllInOneSampler", model=loader, **inputs), loader[4]


def test_all_in_one_nodes_take_the_prompts_and_the_keys_and_leave_nothing_behind(train_on, pack):
    keys = {"loras": {"style.safetensors": 0.5}, "sizes": "48x48"}
    expected = stock_result(ksampler(styled(SD3), SD3[1], side=48))
    # The second run must not get the model that the pack kept, which the first has changed.
    for _ in range(2):
        training = train_on(*all_in_one(), **keys)
        assert close(teachers_result(training, item=2), expected, 1e-3)
        [kept] = [module.KEPT for module in list(sys.modules.values()) if vars(module).get("__file__") == pack]
        assert kept["sd3.safetensors"][1].cond_stage_model.weight.is_meta
    with pytest.raises(FewStepError, match="clip_skip: this graph has no wire for it to change"):
        train_on(*all_in_one(), clip_skip=2)


def test_a_lora_whose_text_half_cannot_reach_the_prompts_is_refused(train_on, tmp_path):
    text_half = {"lora_te1_text_model_encoder_layers_0_mlp_fc1.lora_down.weight": torch.ones(2, 8)}
    save_file(tiny.style_lora(tiny.build("sd3")) | text_half, path := tmp_path / "both.safetensors")
    with pytest.raises(FewStepError, match="loras: this graph has no wire for it to change"):
        train_on(*all_in_one(), loras={str(path): 1})


def test_a_bundle_carries_each_prompt_and_size(train_on):
    latent = Node("EmptyLatentImage", width=64, height=64, batch_size=1)
    bundle = Node("Bundle", model=SD3, positive=text(SD3[1], "coat"), latent=latent)
    sampler = ksampler(
        Node("FastKernels", model=bundle, sage_attention="auto"), SD3[1], positive=bundle[1], latent_image=bundle[2]
    )
    assert close(
        teachers_result(train_on(sampler, sizes="48x48"), item=2), stock_result(ksampler(SD3, SD3[1], 48)), 1e-3
    )


def test_a_list_of_loras_is_recorded_and_a_missing_one_is_refused_until_it_is_skipped(train_on):
    rows = {"a": {"on": True, "lora": "style.safetensors", "strength": 0.5}}
    rows["b"] = {"on": True, "lora": "absent.safetensors", "strength": 1.0}
    sampler = ksampler(Node("LoraList", model=SD3, **rows), SD3[1])
    with pytest.raises(FewStepError, match="\"LoraList\".*has no LoRA 'absent.safetensors'"):
        train_on(sampler)
    training = train_on(sampler, skip="absent.safetensors")
    assert training.plan.teacher.loras == {"style.safetensors": 0.5}
    assert close(teachers_result(training, item=2), stock_result(ksampler(styled(SD3), SD3[1])), 1e-3)


def test_rows_share_no_pass_under_a_replaced_forward(train_on):
    sampler = ksampler(Node("LastRowPatch", model=SD3, scale=3.0), SD3[1], negative="dull")
    training = train_on(sampler)
    assert close(teachers_result(training, item=2), stock_result(sampler), 1e-3)
    batch, net = training.collate([2, 2]), training.net
    x = stock_noise((1, *batch.shape[1:])).expand(batch.shape).to(net.device)
    assert torch.equal(*net.velocity("student", x, torch.full((2,), 0.5), batch.conditions))


def test_a_patch_with_a_network_of_its_own_is_trained_through_and_gets_no_gradient(train_on, pack):
    sampler = ksampler(Node("PicturePromptPatch", model=SD3), SD3[1])
    training = train_on(sampler)
    assert training.trainer.update()["student_gradient_norm"] > 0
    [kept] = [module.KEPT for module in list(sys.modules.values()) if vars(module).get("__file__") == pack]
    assert kept["layer"].weight.grad is None
    assert close(teachers_result(training, item=2), stock_result(sampler), 1e-3)


@pytest.mark.slow
def test_a_checkpoint_computes_in_the_precision_that_its_patches_load_in(models):
    """On a CPU, ComfyUI alone would compute in fp32 whatever the weights are stored in."""
    path = tiny.write_sd15_checkpoint(models / "checkpoints/whole.safetensors")
    model = Teacher(Source(model=str(path), precision="bf16")).patcher.model
    assert model.get_dtype() == (model.manual_cast_dtype or model.get_dtype()) == torch.bfloat16


def test_a_block_that_adds_into_its_input_has_the_gradient_of_the_sum():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with differentiable_kernels():
        hidden = 3 * x
        torch.add(hidden, hidden.square(), out=hidden).sum().backward()
    assert x.grad.tolist() == [3 + 18 * 1, 3 + 18 * 2]


def test_a_guider_with_a_scale_for_each_step_is_learnt_as_it_is(train_on):
    guider = Node("StepwiseGuider", model=SD3, positive=text(SD3[1], "bag"), negative=text(SD3[1], "blurry"))
    sampler = Node(
        "SamplerCustomAdvanced", noise=Node("RandomNoise", noise_seed=0), guider=guider,
        sampler=Node("KSamplerSelect", sampler_name="euler"),
        sigmas=Node("BasicScheduler", model=SD3, scheduler="simple", steps=3, denoise=1.0),
        latent_image=Node("EmptyLatentImage", width=64, height=64, batch_size=1),
    )  # fmt: skip
    training = train_on(sampler)
    assert training.plan.config.guidance == (1, 1)
    assert close(teachers_result(training, item=2), stock_result(sampler), 1e-3)


def test_a_missing_node_brings_no_false_problem_with_it(train_on):
    latent = Node("Absent", positive=text(SD3[1], "a"))
    with pytest.raises(FewStepError, match="Absent, is not installed") as refusal:
        train_on(ksampler(SD3, SD3[1], latent_image=latent))
    assert len(str(refusal.value).splitlines()) == 2


def test_another_model_that_draws_anew_from_a_picture_is_a_choice_and_a_later_pass_is_none():
    first, other = ksampler(SD3, SD3[1], cfg=3), Node("CheckpointLoaderSimple", ckpt_name="other.safetensors")
    picture = Node("VAEEncode", pixels=Node("VAEDecode", samples=first))
    provided = Node("KSamplerProvider", basic_pipe=SD3)
    for later in (
        ksampler(other, other[1], latent_image=picture, denoise=0.4),
        ksampler(other, other[1], latent_image=first),
        ksampler(SD3, SD3[1], latent_image=picture),
        Node("Detailer", samples=first, sampler=provided),
    ):
        graph = saving(later, SD3[2]).graph()
        assert graph[choose_sampler(graph)]["inputs"]["cfg"] == 3
    with pytest.raises(FewStepError, match="several samplers"):
        choose_sampler(saving(ksampler(other, other[1], latent_image=picture), other[2]).graph())
