"""The real teacher. These tests skip where it cannot be downloaded."""

from functools import partial
from threading import Event

import comfy.model_management
import diffusers
import pytest
import torch
from fewstep.cli.main import build_parser
from fewstep.cli.sample import sample
from fewstep.errors import FewStepError
from fewstep.host.builtin import cifar10
from fewstep.host.capture.shorthand import Source
from fewstep.host.capture.teacher import Teacher
from fewstep.host.sampling.solvers import EULER
from fewstep.run import run
from fewstep.training.config_file import build_config
from PIL import Image
from support import close, gradients, stock_noise, stock_sample

SHAPE = (1, 3, 32, 32)


@pytest.fixture(scope="module")
def files():
    try:
        return cifar10.download()
    except FewStepError as error:
        pytest.skip(str(error))


def test_its_output_gradient_and_ddim_steps_are_those_of_diffusers(files):
    ours, theirs = cifar10.load_cifar10(files), diffusers.UNet2DModel.from_pretrained(cifar10.REPOSITORY)
    x, timesteps = stock_noise((2, *SHAPE[1:])).requires_grad_(), torch.tensor([10, 700])
    outputs = ours.model.diffusion_model(x, timesteps), theirs(x, timesteps).sample
    assert close(*outputs, 1e-4)
    assert close(*(torch.autograd.grad(output.square().sum(), x)[0] for output in outputs), 1e-4)

    scheduler = diffusers.DDIMScheduler(timestep_spacing="trailing", clip_sample=False)
    scheduler.set_timesteps(4)
    x = stock_noise(SHAPE)
    with torch.no_grad():
        for timestep in scheduler.timesteps:
            x = scheduler.step(theirs(x, timestep).sample, timestep, x).prev_sample
    empty = cifar10.Cifar10Clip().encode_from_tokens_scheduled(None)
    assert close(stock_sample(ours, SHAPE, positive=empty, negative=empty), x, 0.02)


@pytest.mark.slow
def test_it_trains_with_no_data_and_its_adapter_samples(files, unreported, tmp_path):
    settings = {"method": "flash", "model": "cifar10", "output": str(tmp_path), "steps": 1, "report_samples": 0}
    assert run.train(build_config(settings | {"batch_size": 1, "accumulation": 1, "teacher_steps": 2}))
    words = ["sample", "--model", "cifar10", "--steps", "4", "--output", str(tmp_path / "drawn")]
    words += ["--adapter", str(tmp_path / "adapter.safetensors")]
    sample(build_parser().parse_args([*words, "--prompt", ""]))
    assert Image.open(tmp_path / "drawn/00000.png").size == (256, 256)
    with pytest.raises(FewStepError, match="takes no prompt"):
        sample(build_parser().parse_args([*words, "--prompt", "a cat"]))
    with pytest.raises(FewStepError, match="draws at 256x256 only, not 512x512"):
        sample(build_parser().parse_args([*words, "--prompt", "", "--size", "512", "512"]))
    (prompts := tmp_path / "prompts.txt").write_text("a cat")
    with pytest.raises(FewStepError, match="data: the cifar10 model takes no prompt"):
        run.train(build_config(settings | {"data": str(prompts)}))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "prompt"), [("cifar10", ""), ("cifar10_text", "a red truck")])
def test_the_sampler_that_a_student_learns_leaves_no_speckle(model, prompt, files):
    def speckle(example):
        red, green, _ = example.sample(example.noise(0), 0)[0].float()
        return (red - green).diff(n=2, dim=0).diff(n=2, dim=1).abs().mean()

    own = Teacher(Source(model=model, precision="bf16")).example(prompt)
    assert speckle(own) < 2 * speckle(EULER.applied(own, 20))


@pytest.mark.parametrize("fp8_base", [False, True])
def test_it_trains_in_bf16(fp8_base, files, open_training):
    train = partial(open_training, model="cifar10", data=None, fp8_base=fp8_base)
    assert close(gradients(train(precision="bf16")), gradients(train()).cpu(), 0.2)


def test_a_failed_download_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(FewStepError, match="Could not download google/ddpm-cifar10-32"):
        cifar10.download()


def test_cancel_ends_the_wait_for_a_stalled_download(monkeypatch):
    released = Event()

    def stalled(*_):
        comfy.model_management.interrupt_current_processing()
        released.wait(20)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", stalled)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        cifar10.download(file="absent")
    released.set()
