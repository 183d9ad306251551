"""The real teacher. These tests skip where it cannot be downloaded."""

from functools import partial

import diffusers
import pytest
import tiny
import torch
from fewstep.errors import FewStepError
from fewstep.host.models import cifar10
from fewstep.host.models.loading import ModelFiles
from fewstep.host.sampling.pipeline import Pipeline
from fewstep.host.training import run
from fewstep.training.config_file import build_config
from support import close, gradients, stock_noise, stock_sample

SHAPE = (1, 3, 32, 32)


@pytest.fixture(scope="module")
def files():
    try:
        return ModelFiles.find("cifar10")
    except FewStepError as error:
        pytest.skip(str(error))


def test_its_output_gradient_and_ddim_steps_are_those_of_diffusers(files):
    ours, theirs = files.load_model(), diffusers.UNet2DModel.from_pretrained(cifar10.REPOSITORY)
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


def test_it_trains_with_no_data_and_its_adapter_samples(files, tmp_path):
    settings = {"method": "flash", "model": "cifar10", "output": str(tmp_path), "steps": 1, "report_samples": 0}
    assert run.train(build_config(settings | {"batch_size": 1, "accumulation": 1, "teacher_steps": 2}))
    pipeline = Pipeline(files, str(tmp_path / "adapter.safetensors"))
    assert next(pipeline.generate(True, 1, [""], 1, 0)).shape == (1, 256, 256, 3)
    with pytest.raises(FewStepError, match="takes no prompt"):
        next(pipeline.generate(True, 1, ["a cat"], 1, 0))
    with pytest.raises(FewStepError, match="draws at 256x256 only, not 512x512"):
        next(Pipeline(files, None, size=(512, 512)).generate(False, 1, [""], 1, 0))
    with pytest.raises(FewStepError, match="data, guidance: the cifar10 model takes no prompt"):
        run.train(build_config(settings | {"data": "prompts.txt"}))


@pytest.mark.parametrize("fp8_base", [False, True])
def test_it_trains_in_bf16(fp8_base, files, make_training, monkeypatch):
    monkeypatch.setattr(tiny, "Files", lambda _: files)
    train = partial(make_training, "cifar10", data=None, resolution=256, fp8_base=fp8_base)
    assert close(gradients(train(precision="bf16")), gradients(train()).cpu(), 0.2)


def test_a_failed_download_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(FewStepError, match="Could not download google/ddpm-cifar10-32"):
        ModelFiles.find("cifar10")
