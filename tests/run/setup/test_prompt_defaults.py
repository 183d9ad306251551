"""A graph's own words are trained on, and its prompt is found or the graph is refused."""

import json
import re

import pytest
import tiny
import torch
from checked_data import captions_in
from fewstep.errors import FewStepError
from fewstep.host.capture.shorthand import Source
from fewstep.host.capture.teacher import Teacher
from fewstep.run import run
from fewstep.run.setup.plan import plan_run
from fewstep.training.config_file import build_config
from graphs import ksampler, saved_png, saving, text
from harness import Node
from safetensors.torch import save_file

import nodes as stock

SD3 = Node("CheckpointLoaderSimple", ckpt_name="sd3.safetensors")
TAG_COUNTS = json.dumps({"10_set": {" red hood": 40, "forest": 9}})
LORAS = {
    "plain": {},
    "pixel-art-xl": {},
    "turbo": {},
    "spec": {"modelspec.trigger_phrase": "Lady Grey"},
    "kohya": {"ss_tag_frequency": TAG_COUNTS},
    "odd": {"ss_tag_frequency": "[1]"},
}


class TagLoader:
    """Loads the LoRAs that its text names, and encodes the rest."""

    RETURN_TYPES, FUNCTION = ("CONDITIONING", "MODEL"), "run"
    INPUT_TYPES = staticmethod(lambda: {"required": {"prompt": ("STRING",), "model": ("MODEL",), "clip": ("CLIP",)}})

    def run(self, prompt, model, clip):
        for name in re.findall("<lora:(.+?):", prompt):
            [model] = stock.LoraLoaderModelOnly().load_lora_model_only(model, f"{name}.safetensors", 1.0)
        return stock.CLIPTextEncode().encode(clip, re.sub("<.*?>", "", prompt))[0], model


class NextLine:
    RETURN_TYPES, FUNCTION, calls = ("STRING",), "run", 0
    INPUT_TYPES = staticmethod(lambda: {"required": {"count": ("INT",)}})
    IS_CHANGED = staticmethod(lambda count: float("nan"))

    def run(self, count):
        NextLine.calls += 1
        return (f"line {NextLine.calls % count}",)


class SecondLine:
    RETURN_TYPES, FUNCTION = ("STRING",), "run"
    INPUT_TYPES = staticmethod(lambda: {"required": {"lines": ("STRING",)}})

    def run(self, lines):
        return (lines.splitlines()[1],)


@pytest.fixture(scope="module", autouse=True)
def files(models):
    for name, metadata in LORAS.items():
        save_file(tiny.style_lora(tiny.build("sd3")), models / f"loras/{name}.safetensors", metadata)


@pytest.fixture(autouse=True)
def pack(open_training, monkeypatch):
    for kind in (TagLoader, NextLine, SecondLine):
        monkeypatch.setitem(stock.NODE_CLASS_MAPPINGS, kind.__name__, kind)


def graph_of(words, lora=None, **changes):
    model = Node("LoraLoaderModelOnly", model=SD3, lora_name=f"{lora}.safetensors", strength_model=1.0) if lora else SD3
    changes = {"model": model, "positive": text(SD3[1], words)} | changes
    return saving(ksampler(changes.pop("model"), SD3[1], **changes), SD3[2])


def config_of(folder, graph, **keys):
    return build_config({"method": "flash", "workflow": saved_png(folder, graph), "output": str(folder / "run")} | keys)


def embedding(example):
    return example.guider.original_conds["positive"][0]["cross_attn"]


def encoded(words):
    return tiny.Clip().encode_from_tokens(tiny.Clip().tokenize(words))[0]


@pytest.mark.parametrize(
    ("prompt", "lora", "template"),
    [
        ("a red fox in the snow, at dusk", None, "{prompt}"),
        ("a jellyfish, bioluminescent tendrils", None, "{prompt}"),
        ("score_9, score_8_up,\nmychar, on a beach", None, "score_9, score_8_up, mychar, {prompt}"),
        (
            "1girl, long_hair, (best quality, 8k:1.2) BREAK embedding:x",
            None,
            "{prompt}, (best quality, 8k:1.2), embedding:x",
        ),
        ("A close photo of ohwx riding a horse. 35mm film.", "plain", "ohwx, {prompt}"),
        ("a castle, (sks style:1.1) <lora:plain:1>", "plain", "{prompt}, (sks style:1.1) <lora:plain:1>"),
        ("a castle on a hill, pixel art", "pixel-art-xl", "{prompt}, pixel art"),
        ("a portrait of lady grey in a garden", "spec", "Lady Grey, {prompt}"),
        ("forest, red hood, a basket", "kohya", "{prompt}, red hood"),
        ("paper cutout, a fox in a wood", "odd", "paper cutout, {prompt}"),
        ("a fox, in a wood", "turbo", "{prompt}"),
        ("A woman waits at a bus stop, in the rain", "plain", "{prompt}"),
    ],
)
def test_the_default_template_keeps_tags_and_triggers_and_no_other_words(prompt, lora, template, tmp_path):
    assert plan_run(config_of(tmp_path, graph_of(prompt, lora))).config.prompt_template == template


def test_a_default_run_trains_on_the_graphs_words_at_three_shapes_and_shows_them(open_training, tmp_path, caplog):
    own = "score_9, mychar, on a beach"
    training = open_training(workflow=saved_png(tmp_path, graph_of(own, "plain")), data=None, steps=2)
    dataset = training.data.dataset
    captions = [dataset.caption(number) for number in range(1, len(dataset) + 1)]
    assert "score_9, mychar, a red bicycle" in captions and all("mychar" in caption for caption in captions)
    assert captions.count(own) == len(captions) // 16
    assert f"such as: {own}" in caplog.text and caplog.text.count("such as: ") >= 3
    assert list(dataset.buckets()) == [(48, 64), (64, 48), (64, 64)]
    teacher = Teacher(training.plan.teacher.source)
    assert [teacher.example("bag", size).latent.shape[2:] for size in dataset.buckets()] == [(8, 6), (6, 8), (8, 8)]


def test_other_shapes_are_left_out_for_a_chosen_size_an_area_and_a_later_pass(tmp_path):
    area = {"width": 64, "height": 64, "x": 0, "y": 0, "strength": 1.0}
    in_area = graph_of("", positive=Node("ConditioningSetArea", conditioning=text(SD3[1], "bag"), **area))
    later = graph_of("bag", latent_image=ksampler(SD3, SD3[1]), denoise=0.5).graph()
    last = [key for key, node in later.items() if node["class_type"] == "KSampler"][-1]
    for graph, keys in ((graph_of("bag"), {"sizes": "64x64"}), (in_area, {}), (later, {"sampler": last})):
        assert not plan_run(config_of(tmp_path, graph, **keys)).config.vary_aspect


def test_a_run_goes_on_with_its_words_after_the_graphs_prompt_is_edited(tmp_path, unreported):
    keys = {"batch_size": 1, "accumulation": 1, "rank": 1, "teacher_steps": 2, "dmd": 0, "check_teacher": False}
    keys |= {"preview_every": 0, "report_samples": 0}
    first = run.train(config_of(tmp_path, graph_of("mychar, a bag"), steps=1, **keys))
    second = run.train(config_of(tmp_path, graph_of("8k, a coat"), steps=2, **keys))
    for config in (first, second):
        assert (config.prompt_template, config.own_prompt) == ("mychar, {prompt}", "mychar, a bag")
    with pytest.raises(FewStepError, match="prompt_template was 'mychar, {prompt}'"):
        run.train(config_of(tmp_path, graph_of("a bag"), steps=3, prompt_template="{prompt}", **keys))


def test_a_run_of_an_earlier_format_goes_on_without_a_template(tmp_path):
    (tmp_path / "run").mkdir()
    header = json.dumps({"format_version": 1, "identity": {"steps": 2}})
    save_file({"step": torch.tensor(1)}, tmp_path / "run/state.safetensors", {"fewstep_run": header})
    config = plan_run(config_of(tmp_path, graph_of("score_9, mychar, a bag"))).config
    assert (config.prompt_template, config.own_prompt, config.vary_aspect) == (None, "", False)


@pytest.mark.parametrize("keys", [{}, {"prompt_template": "{prompt}"}])
def test_a_lora_tag_that_a_node_loads_stays_in_the_teacher(keys, open_training, tmp_path, monkeypatch):
    monkeypatch.setattr("fewstep.run.setup.checks.denoising_problem", lambda *_: None)
    loader = Node("TagLoader", prompt="a coat <lora:plain:1>", model=SD3, clip=SD3[1])
    workflow = saved_png(tmp_path, graph_of("", positive=loader, model=loader[1]))
    assert Teacher(Source(workflow=workflow)).example("a fox").guider.model_patcher.patches
    training = open_training(workflow=workflow, check_teacher=True, **keys)
    assert training.plan.teacher.loras == {"plain.safetensors": 1}
    assert [caption.partition(" <")[0] for caption in captions_in(training.data.dataset)] == ["ankle boot", "bag"]
    with pytest.raises(FewStepError, match="its prompt has no <lora:spec:1>"):
        open_training(workflow=workflow, prompt_template="{prompt} <lora:spec:1>")


@pytest.mark.parametrize(("first", "title"), [("masterpiece, best quality", "Other"), ("oil painting", "Subject")])
def test_the_subject_varies_beside_a_box_with_the_stock_title(first, title, tmp_path):
    both = Node("ConditioningConcat", conditioning_to=text(SD3[1], first), conditioning_from=text(SD3[1], "a bag"))
    graph = graph_of("", positive=both).graph()
    titles = {first: stock.NODE_DISPLAY_NAME_MAPPINGS["CLIPTextEncode"], "a bag": title}
    for node in graph.values():
        node["_meta"] = {"title": titles.get(node["inputs"].get("text"))}
    example = Teacher(Source(workflow=saved_png(tmp_path, graph))).example("a cat")
    assert torch.equal(embedding(example), torch.cat([encoded(first), encoded("a cat")], 1))


@pytest.mark.parametrize(
    "writer", [Node("NextLine", count=2), Node("NextLine", count=3), Node("SecondLine", lines="bag\ncoat")]
)
def test_a_prompt_writer_that_cannot_be_varied_is_named_and_the_cure_works(writer, tmp_path):
    workflow = saved_png(tmp_path, graph_of(writer))
    with pytest.raises(FewStepError, match=r'(?s)prompt_input: .*\n  \d+\.text: from "\w+Line"') as refusal:
        Teacher(Source(workflow=workflow))
    teacher = Teacher(Source(workflow=workflow, prompt_input=re.search(r"\n  (\S+):", str(refusal.value))[1]))
    assert torch.equal(embedding(teacher.example("a cat")), encoded("a cat"))


def test_prompts_are_refused_where_no_text_changes_the_picture(open_training, tmp_path):
    zeroed = Node("ConditioningZeroOut", conditioning=text(SD3[1], "a bag"))
    workflow = saved_png(tmp_path, graph_of("", positive=zeroed, negative=zeroed))
    with pytest.raises(FewStepError, match="no text in this graph changes its prompt"):
        open_training(workflow=workflow)
    assert captions_in(open_training(workflow=workflow, data=None).data.dataset) == [""]
