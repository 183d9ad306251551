"""The teacher's rollout is the user's own sampling, or the run says beforehand why not."""

from dataclasses import replace
from types import SimpleNamespace

import comfy.sample
import comfy.samplers
import pytest
import tiny
from comfy_extras import nodes_model_advanced
from fewstep.host.capture.sampler import OTHER_PICTURES, choose_rollout_sampler
from fewstep.host.network.rows import Row
from fewstep.run.setup import checks
from fewstep.samplers.schedule import add_noise
from graphs import ksampler, on_demo, saved_png, saving
from harness import Node
from support import close, stock_noise, sweep

# Those that add fresh noise, by what their papers and their source say.
STOCHASTIC = ("ancestral", "sde", "lcm", "ddpm", "seeds", "sa_solver")


@pytest.fixture(params=sweep(["demo", "sd15"], "demo"))
def training(request, open_training, models, tmp_path):
    loader = Node("CheckpointLoaderSimple", ckpt_name="sd15.safetensors")
    graph = on_demo() if request.param == "demo" else saving(ksampler(loader, loader[1], tiny.side("sd15")), loader[2])
    return open_training(workflow=saved_png(tmp_path, graph))


def ends(training, name, scheduler):
    """The rollout's and the stock sampler's."""
    net, batch = training.net, training.collate([1])
    [row] = batch.conditions
    stock = comfy.samplers.KSampler(net.patcher, 5, net.device, name, scheduler)
    example = replace(row.example, sampler=comfy.samplers.sampler_object(name), sigmas=stock.sigmas)
    net.sampler, noise = choose_rollout_sampler(example, False, False), stock_noise(row.latent.shape)
    net.path = replace(net.path, levels=example.levels.float())
    path = net.roll_out(noise, [Row.of(example, True)], example.guidance, len(stock.sigmas) - 1)
    assert path.states.isfinite().all() and close(path.states[0], net.start(noise, [Row.of(example, True)]), 0.01)
    # The check before a run takes fewer steps, on which no sampler may fail it.
    teacher = SimpleNamespace(rollout_sampler=net.sampler, reset_patches=lambda: None)
    batch = replace(batch, conditions=[Row.of(example, True)])
    assert checks.teacher_problem(net, batch, checks.stock_picture(teacher, example)) is None, (name, scheduler)
    theirs = example.sample(noise, 0)
    return net.samples(path.states[-1], row), theirs


def test_every_samplers_rollout_ends_at_its_picture_unless_it_adds_noise(training):
    for name in comfy.samplers.KSampler.SAMPLERS:
        ours, theirs = ends(training, name, "simple")
        keeps_seeds = training.net.sampler.keeps_seeds
        assert keeps_seeds != any(word in name for word in STOCHASTIC), name
        assert close(ours, theirs, 1e-3) == keeps_seeds, name


def test_every_schedulers_rollout_ends_at_its_picture(training):
    for scheduler in comfy.samplers.KSampler.SCHEDULERS:
        assert close(*ends(training, "dpmpp_2m", scheduler), 1e-3), scheduler


def test_a_batch_of_rollouts_is_each_alone(open_training):
    training = open_training(model="demo")
    batch, net = training.collate([1, 2]), training.net
    noise = stock_noise(batch.shape)
    together = net.roll_out(noise, batch.conditions, 3, 4).states
    for row in (0, 1):
        alone = net.roll_out(noise[row : row + 1], batch.conditions[row : row + 1], 3, 4).states
        assert close(together[:, row], alone[:, 0], 1e-4)


@pytest.mark.parametrize(
    ("name", "keys", "adds_noise"),
    [
        ("euler_ancestral", {}, False),
        ("euler_ancestral", {"method": "flash", "distilled": True}, True),
        ("euler_ancestral", {"distilled": True}, False),
        ("euler_cfg_pp", {}, None),
    ],
)
def test_the_plan_says_when_seeds_will_draw_other_pictures(name, keys, adds_noise, open_training, tmp_path, caplog):
    training = open_training(workflow=saved_png(tmp_path, on_demo(sampler_name=name, steps=12)), **keys)
    assert (OTHER_PICTURES in caplog.text) == (adds_noise is not None)
    assert (training.net.path.adds_noise, training.net.path.is_distilled) == (bool(adds_noise), "distilled" in keys)


@pytest.mark.skipif(not hasattr(nodes_model_advanced, "ModelNoiseScale"), reason="an older ComfyUI")
@pytest.mark.parametrize(
    "keys",
    [
        {"method": "flash", "dmd": 1, "perceptual": 1, "adversarial": 1},
        {"method": "flash", "targets": "paper"},
        {"method": "shortcut", "targets": "paper"},
    ],
)
def test_all_noise_in_training_follows_model_noise_scale(keys, open_training, tmp_path, monkeypatch):
    scaled = Node("ModelNoiseScale", model=Node("FewStepDemoLoader"), noise_scale=8.0)
    training, sizes = open_training(workflow=saved_png(tmp_path, on_demo(scaled, steps=12)), **keys), []
    for module in ("consistency", "flash", "losses", "realism"):
        monkeypatch.setattr(
            f"fewstep.training.objectives.{module}.add_noise",
            lambda data, noise, level: sizes.append(float(noise.std())) or add_noise(data, noise, level),
        )
    training.trainer.update()
    assert sizes and sizes == pytest.approx([8] * len(sizes), rel=0.1)


@pytest.mark.parametrize(("keys", "name"), [({}, "dpmpp_2m"), ({"distilled": True}, "lcm")])
def test_a_few_step_model_at_many_steps_keeps_lcm_when_the_key_says_so(keys, name, open_training, tmp_path):
    graph = saved_png(tmp_path, on_demo(sampler_name="lcm", steps=12))
    training = open_training(workflow=graph, method="flash", check_teacher=True, **keys)
    assert training.net.sampler.sampler.sampler_function.__name__ == f"sample_{name}"
