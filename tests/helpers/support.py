"""Helpers that several test files share."""

import comfy.model_management
import comfy.sample
import comfy.samplers
import comfy.supported_models
import pytest
import tiny
import torch
from fewstep.host.sampling.own_samplers import plan_for_adapter, run_sampler
from fewstep.samplers.noise import Stream
from fewstep.training.generate import generate

FAMILIES = [
    pytest.param(name, marks=pytest.mark.skipif(not hasattr(comfy.supported_models, config), reason=f"no {config}"))
    for name, (config, _) in tiny.FAMILY_MODELS.items()
]
each_family = pytest.mark.parametrize("name", FAMILIES)


def sweep(cases, *always):
    """The cases that are not named run only with --full."""
    params = [case if hasattr(case, "marks") else pytest.param(case) for case in cases]
    return [
        it if it.values[0] in always else pytest.param(*it.values, marks=[*it.marks, pytest.mark.slow]) for it in params
    ]


def close(ours, theirs, tolerance):
    """Whether the difference is within `tolerance` of the size of `theirs`."""
    assert ours.shape == theirs.shape
    assert theirs.isfinite().all()
    return bool((ours.cpu() - theirs.cpu()).norm() <= tolerance * theirs.norm())


@torch.no_grad()
def jumble(training):
    """Stands in for training: gives the adapter a real effect, in values that half precision holds exactly."""
    stream = Stream("jumble")
    for weight in training.net.trainable("student").values():
        weight.copy_((0.3 * weight[0].numel() ** -0.5 * stream.normal_like(weight)).half())


def exported(training, folder):
    training.write_adapter(folder / "adapter.safetensors")
    return folder / "adapter.safetensors"


def stock_noise(shape, seed=0):
    return comfy.sample.prepare_noise(torch.zeros(shape), seed)


def prompt(text="bag", **extras):
    [(embedding, given)] = tiny.Clip().encode_from_tokens_scheduled(tiny.Clip().tokenize(text))
    return [[embedding, given | extras]]


def stock_sample(model, shape, steps=4, cfg=1.0, positive=None, negative=None, latent=None, mask=None, **extras):
    """ComfyUI's own Euler sampler and simple scheduler."""
    sigmas = comfy.samplers.simple_scheduler(model.get_model_object("model_sampling"), steps)
    return comfy.sample.sample_custom(
        model, stock_noise(shape), cfg, comfy.samplers.sampler_object("euler"), sigmas, positive or prompt(**extras),
        negative or prompt("a blurry photo"), torch.zeros(shape) if latent is None else latent, mask,
        disable_pbar=True, seed=0,
    )  # fmt: skip


def through_nodes(model, shape, steps=4, guidance=None):
    """What the sampler nodes run."""
    plan = plan_for_adapter(model, steps, guidance=guidance)
    return run_sampler(model, plan, prompt(), {"samples": torch.zeros(shape)}, 0)["samples"]


def in_trainer(training, who, steps, guidance, item=1):
    """What the trainer draws on the stock sampler's noise, as a sampler would return it."""
    batch, net = training.collate([item]), training.net
    noise, corrections = stock_noise(batch.shape).to(net.device), training.trainer.corrections
    latents = generate(
        net, who, noise, batch.conditions, steps, guidance, 0, corrections if who == "shortcut" else None
    )
    return net.samples(latents, batch.conditions[0])


def to_meta(training, monkeypatch, offload=0):
    """Moves a run to the device whose tensors hold no values."""
    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda *_, **__: 1e12)
    net = training.net
    net.device = net.offloader.device = net.patcher.load_device = torch.device("meta")
    for layer in net.roles.layers.values():
        for role, pair in layer.loras.items():
            layer.loras[role] = pair._make(torch.nn.Parameter(half.to("meta")) for half in pair)
    for embedding in net.embeddings.values():
        embedding.to("meta")
    net.offloader.place(offload)
    return training


def gradients(training):
    """Of a loss that passes through the student, and then through the teacher's features."""
    jumble(training)
    batch, net = training.collate([1]), training.net
    x, probe = (stock_noise(batch.shape, seed).to(net.device) for seed in (1, 2))
    level, weights = net.schedule.level(torch.tensor([0.5])), list(net.trainable("student").values())
    velocity = net.velocity("student", x, level, batch.conditions, torch.tensor([2.0]), torch.tensor([0.25]))
    features = net.features(x - 0.3 * velocity, level, batch.conditions)
    loss = (velocity * probe).mean() + sum(part.tanh().mean() for part in features)
    return torch.cat([part.flatten() for part in torch.autograd.grad(256 * loss, weights, materialize_grads=True)])
