"""The trainer's teacher is the user's sampler, whatever lies before it, and nothing else of the graph runs."""

import copy
import dataclasses
import gc
import random
import time

import comfy.samplers
import folder_paths
import numpy as np
import pytest
import tiny
import torch
from data_folders import write_pair
from fewstep.adapter_file import read_adapter_info
from fewstep.errors import FewStepError
from fewstep.host.builtin import demo
from fewstep.host.capture.choice import choose_sampler
from fewstep.host.capture.shorthand import Source
from fewstep.host.capture.storing import restored, stored
from fewstep.host.capture.teacher import Teacher
from fewstep.host.models.example import Example
from fewstep.host.network import blocks
from fewstep.host.network.recording import record_sampling
from fewstep.run.setup import checks
from graphs import ksampler, on_demo, saved_png, saving, stock_result, teachers_result, text
from harness import Node
from PIL import Image
from safetensors.torch import save_file
from support import close, exported, stock_noise

import nodes as stock

DEMO = Node("FewStepDemoLoader")


@pytest.fixture(autouse=True)
def own_folders(models, tmp_path, monkeypatch):
    """Random weights denoise nothing, so that check alone is left out."""
    monkeypatch.setattr(checks, "denoising_problem", lambda *_: None)
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path))
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 4), dtype=np.uint8)
    pixels[..., 3] = 255 * (np.arange(64) < 24)
    Image.fromarray(pixels).save(tmp_path / "own.png")


@pytest.fixture
def train_on(open_training, tmp_path):
    (tmp_path / "bag.txt").write_text("bag")

    def train(graph, **keys):
        usual = {"workflow": saved_png(tmp_path, graph), "data": str(tmp_path / "bag.txt"), "check_teacher": True}
        return open_training(**usual | keys)

    return train


@pytest.fixture
def capture(tmp_path):
    return lambda graph, **keys: Teacher(Source(workflow=saved_png(tmp_path, graph), **keys))


def checkpoint(name):
    return Node("CheckpointLoaderSimple", ckpt_name=f"{name}.safetensors")


def patched(kind, **inputs):
    return lambda loader: ksampler(Node(kind, model=loader, **inputs), loader[1])


def dual_cfg(loader):
    conds = {name: text(loader[1], words) for name, words in (("cond1", "bag"), ("cond2", ""), ("negative", "a b"))}
    guider = Node("DualCFGGuider", model=loader, **conds, cfg_conds=3.0, cfg_cond2_negative=1.5, style="regular")
    return Node(
        "SamplerCustomAdvanced", noise=Node("RandomNoise", noise_seed=0), guider=guider,
        sampler=Node("KSamplerSelect", sampler_name="euler"),
        sigmas=Node("BasicScheduler", model=loader, scheduler="simple", steps=3, denoise=1.0),
        latent_image=Node("EmptyLatentImage", width=64, height=64, batch_size=1),
    )  # fmt: skip


def windowed_control(loader, picture="own.png"):
    applied = Node(
        "ControlNetApplyAdvanced", positive=text(loader[1], "bag"), negative=text(loader[1], ""), strength=0.8,
        control_net=Node("TinyControl"), image=Node("LoadImage", image=picture), start_percent=0.2, end_percent=0.6,
    )  # fmt: skip
    return ksampler(loader, loader[1], positive=applied, negative=applied[1])


def from_picture(loader, picture="own.png", is_masked=False):
    image = Node("LoadImage", image=picture)
    latent = Node("VAEEncode", pixels=image, vae=loader[2])
    latent = Node("SetLatentNoiseMask", samples=latent, mask=image[1]) if is_masked else latent
    return ksampler(loader, loader[1], latent_image=latent, denoise=0.6)


def expert(loader, first, last, latent=None):
    inputs = ksampler(loader, loader[1], steps=4).inputs
    inputs = {name: value for name, value in inputs.items() if name not in ("seed", "denoise")}
    inputs |= {"add_noise": "disable" if latent else "enable", "noise_seed": 0, "start_at_step": first}
    inputs |= {"end_at_step": last, "return_with_leftover_noise": "disable" if latent else "enable"}
    return Node("KSamplerAdvanced", **inputs | ({"latent_image": latent} if latent else {}))


SKIP_LAYERS = {"double_layers": "0", "single_layers": "", "scale": 3.0, "start_percent": 0.2, "end_percent": 0.9}
GRAPHS = {
    "CFGNorm": ("sd3", patched("CFGNorm", strength=1.0)),
    "RescaleCFG": ("sd15", patched("RescaleCFG", multiplier=0.7)),
    "PAG": ("sd15", patched("PerturbedAttentionGuidance", scale=3.0)),
    "SkipLayerGuidance": ("sd3", patched("SkipLayerGuidanceDiT", **SKIP_LAYERS, rescaling_scale=0.0)),
    "APG": ("sd3", patched("APG", eta=1.0, norm_threshold=5.0, momentum=0.0)),
    "DualCFG": ("sd3", dual_cfg),
    "a windowed ControlNet": ("sd15", windowed_control),
    "a zeroed negative": (
        "sd3",
        lambda it: ksampler(it, it[1], negative=Node("ConditioningZeroOut", conditioning=text(it[1], "bag"))),
    ),
    "image-to-image": ("sd15", from_picture),
    "inpainting": ("sd3", lambda loader: from_picture(loader, is_masked=True)),
    "the first expert": ("sd3", lambda loader: expert(loader, 0, 2)),
}


class TinyControl:
    RETURN_TYPES, FUNCTION = ("CONTROL_NET",), "load"
    INPUT_TYPES = dict

    def load(self):
        return (tiny.control_net(),)


stock.NODE_CLASS_MAPPINGS["TinyControl"] = TinyControl


@pytest.mark.parametrize("case", GRAPHS)
def test_the_teacher_is_the_graphs_sampler_and_trains(case, train_on):
    name, build = GRAPHS[case]
    loader = checkpoint(name)
    training = train_on(saving(build(loader), loader[2]))
    expected = stock_result(build(loader))
    assert close(teachers_result(training), expected, 1e-3)
    assert not close(stock_result(ksampler(loader, loader[1])), expected, 1e-2)
    assert training.trainer.update()["student_gradient_norm"] > 0


@pytest.mark.parametrize("build", [windowed_control, from_picture])
def test_a_training_picture_takes_the_place_of_the_graphs_own_even_if_that_is_gone(build, train_on, tmp_path):
    write_pair(tmp_path / "data", [])
    Image.open(tmp_path / "data/a.png").save(tmp_path / "trained.png")
    loader = checkpoint("sd15")
    for own, keys in (("own.png", {}), ("gone.png", {"resolution": 64})):
        training = train_on(saving(build(loader, own), loader[2]), data=str(tmp_path / "data"), **keys)
        assert close(teachers_result(training), stock_result(build(loader, "trained.png")), 1e-3)
    with pytest.raises(FewStepError, match="needs a folder of pictures"):
        train_on(saving(build(loader, "gone.png"), loader[2]))


def test_each_expert_trains_on_its_own_part_of_the_schedule(train_on, tmp_path, caplog):
    high, low = checkpoint("sd3"), checkpoint("sd35")
    graph = saving(expert(low, 2, 4, expert(high, 0, 2)), high[2]).graph()
    second = [key for key, node in graph.items() if node["class_type"] == "KSamplerAdvanced"][1]
    first_span = read_adapter_info(exported(train_on(graph), tmp_path)).span
    assert f"train again with sampler: {second}" in caplog.text
    training = train_on(graph, sampler=second, method="flash")
    assert (first_span, read_adapter_info(exported(training, tmp_path)).span) == ((1, 0.75), (0.75, 0))
    batch = training.collate([1])
    # It goes on from the first pass, and adds no noise of its own.
    assert torch.equal(*(training.net.start(torch.randn(batch.shape), batch.conditions) for _ in range(2)))
    assert training.trainer.update()["student_gradient_norm"] > 0


def test_the_adapter_names_the_guider_patches_that_it_learnt(train_on, tmp_path):
    info = read_adapter_info(exported(train_on(on_demo(Node("CFGNorm", model=DEMO, strength=1.0))), tmp_path))
    assert info.distilled == {"sampler_post_cfg_function": "CFGNorm"}
    assert info.guidance[0] < info.default_guidance == 2.5 < info.guidance[1]


def test_a_wired_node_takes_cfg_negative_and_size_from_the_sampler_beside_it(train_on):
    loader = checkpoint("sd3")
    beside = saving(ksampler(loader, loader[1], side=48, cfg=7.0, negative="coat"), loader[2])
    trained = Node("FewStepShortcutPatch", model=loader, adapter=Node("FewStepTrain", teacher=loader))
    plan = train_on(Node("Both", a=saving(ksampler(trained, loader[1], cfg=1.0), loader[2]), b=beside)).plan
    assert (plan.usual_guidance, plan.config.negative_prompt, plan.config.sizes) == (7, "coat", ((48, 48),))
    alone = train_on(Node("FewStepTrain", teacher=loader), resolution=64).plan
    assert (alone.usual_guidance, alone.config.negative_prompt) == (4.5, "")


def test_keys_change_the_graphs_size_negative_and_guidance_and_a_computed_size_is_read(train_on):
    loader = checkpoint("sd3")
    latent = Node("EmptyLatentImage", width=Node("PrimitiveInt", value=48), height=32, batch_size=4)
    graph = saving(ksampler(loader, loader[1], latent_image=latent), loader[2])
    assert train_on(graph).collate([1]).shape == (1, 16, 4, 6)
    training = train_on(graph, sizes="64x64", negative_prompt="dull", guidance=4)
    assert close(teachers_result(training), stock_result(ksampler(loader, loader[1], negative="dull", cfg=4.0)), 1e-3)


def chosen_cfg(graph, *args):
    graph = graph.graph()
    return graph[choose_sampler(graph, *args)]["inputs"]["cfg"]


def test_the_sampler_is_the_one_that_made_the_picture():
    idle, first, other = (ksampler(DEMO, DEMO[1], cfg=cfg) for cfg in (2, 3, 4))
    later = ksampler(DEMO, DEMO[1], cfg=5, latent_image=Node("LatentUpscaleBy", samples=first))
    graph = Node("SaveAnything", images=Node("VAEDecode", samples=later)).graph()
    assert graph[choose_sampler({f"0{key}": node for key, node in idle.graph().items()} | graph)]["inputs"]["cfg"] == 3
    pair = Node("Both", a=saving(first, DEMO[2], "a"), b=saving(other, DEMO[2], "tests/b"))
    assert chosen_cfg(pair, None, "b_00007_.png") == 4
    with pytest.raises(FewStepError, match=r'(?s)several samplers.*"KSampler" \(node \d\).*"KSampler"'):
        chosen_cfg(pair)
    switch = Node("ComfySwitchNode", switch=Node("PrimitiveBoolean", value=True), on_false=first, on_true=other)
    assert chosen_cfg(saving(switch, DEMO[2])) == 4
    titled = pair.graph()
    next(node for node in titled.values() if node["inputs"].get("cfg") == 3)["_meta"] = {"title": "Sharp"}
    assert titled[choose_sampler(titled, "sharp")]["inputs"]["cfg"] == 3


def positive_for(teacher, prompt):
    return teacher.example(prompt).guider.original_conds["positive"][0]["cross_attn"]


def test_the_prompt_goes_where_the_graph_types_it_or_where_the_user_says(capture, open_training):
    loader = checkpoint("sd3")
    joined = Node("StringConcatenate", string_a="oil painting", string_b="a bag", delimiter=" of ")
    graph = saving(ksampler(loader, loader[1], positive=text(loader[1], Node("PreviewAny", source=joined))), loader[2])
    with pytest.raises(FewStepError, match=r"(?s)several texts.*string_a.*'oil painting'.*string_b") as refusal:
        capture(graph)
    assert "blurry" not in str(refusal.value)
    expected = tiny.Clip().encode_from_tokens(tiny.Clip().tokenize("oil painting of a cat"))[0]
    assert torch.equal(positive_for(capture(graph, prompt_input="StringConcatenate.string_b"), "a cat"), expected)
    joined.inputs["string_b"] = Node("PrimitiveString", value="a bag")
    titled = graph.graph()
    next(node for node in titled.values() if "value" in node["inputs"])["_meta"] = {"title": "Prompt"}
    assert torch.equal(positive_for(capture(titled), "a cat"), expected)


PACK = """
from pathlib import Path
Path(__file__).with_suffix(".loaded").touch()

class {0}:
    RETURN_TYPES, FUNCTION, {1} = ("MODEL",), "run", True
    INPUT_TYPES = staticmethod(lambda: {{"required": {{"model": ("MODEL",)}}}})

    def run(self, model):
        Path(__file__).with_suffix(".ran").touch()
        return (model,)

NODE_CLASS_MAPPINGS = {{"{0}": {0}}}
"""


def test_only_needed_packs_load_and_output_paid_and_unknown_nodes_never_run(capture, tmp_path, monkeypatch):
    packs = {"Needed": "PLAIN", "Unneeded": "PLAIN", "Uploads": "OUTPUT_NODE", "Bills": "API_NODE"}
    for name, mark in packs.items():
        (tmp_path / f"{name}.py").write_text(PACK.format(name, mark))
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "custom_nodes", ([str(tmp_path)], set()))
    model = Node("Absent", model=Node("Bills", model=Node("Uploads", model=Node("Needed", model=DEMO))))
    graph = Node("Unneeded", model=on_demo(Node("EasyCache", model=model), sampler_name="none"))
    every_problem = r'(?s)"Uploads".*output node.*"Bills".*paid.*"Absent".*not installed.*no \'none\' for its sampler'
    with pytest.raises(FewStepError, match=every_problem):
        capture(graph)
    assert not list(tmp_path.glob("*.ran"))
    graph.inputs["model"].inputs["images"].inputs["samples"].inputs["sampler_name"] = "euler"
    teacher = capture(graph, skip=("Uploads", "Bills", "absent"))
    assert [path.stem for path in tmp_path.glob("*.ran")] == ["Needed"]
    assert not (tmp_path / "Unneeded.loaded").exists()
    assert "Custom nodes that run: Needed." in teacher.notes and "EasyCache" in teacher.notes[0]


class OwnLoader:
    """Reads a pickle as carelessly as it can, and loads in fp32 whatever ComfyUI would choose."""

    RETURN_TYPES, FUNCTION = ("MODEL", "CLIP", "VAE"), "load"
    INPUT_TYPES = staticmethod(lambda: {"optional": {"pickle": ("STRING",)}})

    def load(self, pickle=None):
        if pickle:
            torch.load(pickle, weights_only=False)
        return tiny.build("sd15"), tiny.Clip(), tiny.Vae("sd15")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_loaders_own_precision_is_kept_and_its_pickle_runs_nothing(train_on, tmp_path, monkeypatch):
    monkeypatch.setitem(stock.NODE_CLASS_MAPPINGS, "OwnLoader", OwnLoader)
    loader = Node("OwnLoader")
    training = train_on(saving(ksampler(loader, loader[1]), loader[2]), precision="bf16")
    assert training.net.dtype == torch.float32 and training.trainer.update()["student_gradient_norm"] > 0
    torch.save(Touches(tmp_path / "ran"), tmp_path / "a.ckpt")
    loader.inputs["pickle"] = str(tmp_path / "a.ckpt")
    with pytest.raises(FewStepError, match="OwnLoader.*UnpicklingError"):
        train_on(saving(ksampler(loader, loader[1]), loader[2]))
    assert not (tmp_path / "ran").exists()


def styled(name, strength=1.0):
    return Node("LoraLoaderModelOnly", model=DEMO, lora_name=name, strength_model=strength)


LOOP = on_demo(styled("a")).graph()
LOOP["1"]["inputs"]["model"] = ["1", 0]
UNFIT = {
    "KSampler.*cfg is not from 1 to 30": on_demo(cfg=0.5),
    "KSampler.*Failed to convert": on_demo(cfg=10**400),
    "takes no step": on_demo(denoise=0.0),
    "has no sampler": Node("SaveImage", images=DEMO),
    "is wired in a loop": LOOP,
    "this ComfyUI has no '/": on_demo(styled(str(demo.WEIGHTS))),
    "this ComfyUI has no '../checkpoints": on_demo(styled("../checkpoints/sd3.safetensors")),
    "other.safetensors fits no layer": on_demo(styled("other.safetensors")),
    "wider.safetensors was made for a model of another size": on_demo(styled("wider.safetensors")),
    "a FewStep adapter is no teacher": on_demo(Node("FewStepFlashLoader", model=DEMO, adapter="a", strength=1.0)),
}


@pytest.mark.parametrize("message", UNFIT)
def test_a_graph_that_cannot_teach_is_refused_by_name(message, capture, models):
    save_file(tiny.style_lora(tiny.build("sd15")), models / "loras/other.safetensors")
    save_file(tiny.style_lora(tiny.build("sd3")), models / "loras/wider.safetensors")
    with pytest.raises(FewStepError, match=message):
        capture(UNFIT[message])


def test_chained_switches_take_no_longer_with_each():
    graph = on_demo().graph() | {"s0": {"class_type": "PrimitiveBoolean", "inputs": {"value": True}}}
    for number in range(1, 200):
        inputs = dict.fromkeys(("switch", "on_true", "on_false"), [f"s{number - 1}", 0])
        graph[f"s{number}"] = {"class_type": "ComfySwitchNode", "inputs": inputs}
    started = time.process_time()
    assert graph[choose_sampler(graph)]["class_type"] == "KSampler"
    assert time.process_time() - started < 30


def test_a_guider_with_momentum_is_learnt_and_no_call_depends_on_the_one_before(train_on):
    guided = Node("APG", model=DEMO, eta=1.0, norm_threshold=5.0, momentum=-0.5)
    training = train_on(on_demo(guided, steps=6))
    net, [row] = training.net, training.collate([1]).conditions
    x, guidance = stock_noise(row.latent.shape), torch.tensor([2.5])
    first, again = (net.velocity("teacher", x, torch.ones(1), [row], guidance) for _ in range(2))
    assert torch.equal(first, again)
    assert close(teachers_result(training), stock_result(ksampler(guided, DEMO[1], 112, "", steps=6)), 1e-3)
    assert training.trainer.update()["student_gradient_norm"] > 0


def test_a_rollout_that_drops_the_graphs_sampler_is_refused(train_on, monkeypatch):
    def with_euler(row, guider, _sampler, *rest):
        return record_sampling(row, guider, comfy.samplers.sampler_object("euler"), *rest)

    graph = on_demo(sampler_name="euler_cfg_pp", cfg=1.0, steps=12)
    train_on(graph)
    monkeypatch.setattr("fewstep.host.network.denoiser.record_sampling", with_euler)
    with pytest.raises(FewStepError, match="teacher's picture differs"):
        train_on(graph)


def test_the_checks_catch_a_wrong_teacher_and_a_wrong_gradient(train_on, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fewstep.run.setup.examples.stored", lambda _, own, dtype: stored(own, own, dtype))
        with pytest.raises(FewStepError, match="teacher's picture differs"):
            train_on(on_demo(positive=text(DEMO[1], "coat")), cache="/".join([folder_paths.input_directory, "a"]))
    recomputed = blocks.recomputed

    def half_lost(compute, copies):
        return tuple(part if part is None else (part + part.detach()) / 2 for part in recomputed(compute, copies))

    monkeypatch.setattr(blocks, "recomputed", half_lost)
    with pytest.raises(FewStepError, match="gradient is wrong"):
        train_on(on_demo(), gradient_checkpointing=True)


def test_an_accelerator_is_either_the_teacher_or_the_start(train_on, models, caplog):
    save_file(
        {key: 0.1 * value for key, value in tiny.style_lora(demo.load_demo()).items()},
        models / "loras/lightning.safetensors",
    )
    graph = on_demo(styled("lightning.safetensors"), cfg=1.0, steps=8)
    with pytest.raises(
        FewStepError, match=r"set skip: \[lightning.safetensors\]. For fewer steps with it, remove init"
    ):
        train_on(graph, init="lightning.safetensors")
    fewer = train_on(graph)
    assert fewer.net.path.is_distilled and fewer.plan.teacher.loras == {"lightning.safetensors": 1}
    assert "This learns fewer steps with lightning.safetensors" in caplog.text
    repair = train_on(graph, init="lightning.safetensors", skip="lightning.safetensors")
    assert not repair.net.path.is_distilled and not repair.plan.teacher.loras
    assert close(teachers_result(repair), stock_result(ksampler(DEMO, DEMO[1], 112, "", cfg=2.0, steps=32)), 1e-3)


def with_other_ids(last_node, start):
    graph = last_node.graph()
    for inputs in (node["inputs"] for node in graph.values()):
        inputs.update({name: [f"{start}{x[0]}", x[1]] for name, x in inputs.items() if isinstance(x, list)})
    return {f"{start}{key}": node for key, node in graph.items()}


def test_a_teacher_is_the_same_whatever_the_seed_prompt_and_ids_and_not_with_another_cfg_or_negative(capture):
    usual = capture(on_demo()).digest()
    other = on_demo(seed=5, steps=20, positive=text(DEMO[1], "coat"), negative=text(DEMO[1], ""))
    assert capture(with_other_ids(other, 9)).digest() == usual
    assert usual not in {capture(on_demo(**change)).digest() for change in ({"cfg": 3.0}, {"negative": "coat"})}


def test_a_graph_with_several_negatives_reads_the_same_in_every_process(capture):
    """A run resumes only with the negative that it saved. Other ids hash otherwise, as in another process."""
    both = Node("ConditioningCombine", conditioning_1=text(DEMO[1], "coat"), conditioning_2=text(DEMO[1], "dress"))
    found = {capture(with_other_ids(on_demo(negative=both), start)).negative_prompt for start in range(10, 22)}
    assert found == {"coat"}


@pytest.mark.parametrize("guidance", [0.5, 50.0])
def test_a_flux_guidance_that_no_adapter_can_hold_is_refused_unless_the_key_is_set(guidance, capture, open_training):
    loader = checkpoint("flux")
    positive = Node("FluxGuidance", conditioning=text(loader[1], "bag"), guidance=guidance)
    graph = saving(ksampler(loader, loader[1], cfg=1.0, positive=positive), loader[2])
    with pytest.raises(FewStepError, match="KSampler.*not from 1 to 30. Change it there, or set guidance"):
        capture(graph)
    assert capture(graph, guidance=(30, 30)).own.guidance == 30


def test_the_text_encoder_is_gone_before_training(train_on):
    loader = checkpoint("sd3")
    gc.collect()
    before = sum(type(each) is tiny.Clip for each in gc.get_objects())
    training = train_on(saving(ksampler(loader, loader[1]), loader[2]))
    assert sum(type(each) is tiny.Clip for each in gc.get_objects()) == before
    assert training.trainer.update()


class Holder:
    def __init__(self, **members):
        vars(self).update(members)


def random_value(draw, shape, depth=0):
    """`shape` decides what is a container or an object, and `draw` the values."""
    kind = shape.choice(["tensor", "number"] + ["list", "dict", "object"] * (depth < 3))
    if kind in ("tensor", "number"):
        return (
            torch.full((draw.randint(1, 2),), float(draw.randint(0, 1)))
            if kind == "tensor"
            else draw.choice([0, None, "a"])
        )
    members = {name: random_value(draw, shape, depth + 1) for name in "abc"}
    return {"list": [*members.values(), *[1] * draw.randint(0, 2)], "dict": members, "object": Holder(**members)}[kind]


def plain(value):
    if isinstance(value, Holder | dict):
        return type(value), {name: plain(part) for name, part in getattr(value, "__dict__", value).items()}
    return list(map(plain, value)) if isinstance(value, list) else value.tolist() if torch.is_tensor(value) else value


@pytest.mark.parametrize("seed", range(20))
def test_any_example_comes_back_from_its_difference_and_leaves_the_graphs_own_alone(seed):
    def example(values):
        guider = comfy.samplers.CFGGuider(Holder(model_options={}))
        guider.original_conds = {"positive": random_value(random.Random(values), random.Random(seed))}
        return Example(guider, torch.tensor([values]), None, None, torch.ones(2))

    own, other = example(2 * seed), example(2 * seed + 1)
    before = copy.deepcopy(own.guider.original_conds)
    back = restored(stored(other, own, torch.float32), own)
    assert plain([back.guider.original_conds, back.latent]) == plain([other.guider.original_conds, other.latent])
    assert plain(own.guider.original_conds) == plain(before)
    assert len(stored(own, own, torch.float32)) == 1
    on_a_card = dataclasses.replace(own, latent=own.latent.to("meta"))
    assert restored(stored(other, own, torch.float32), on_a_card).latent.is_meta
