"""Prompts as people keep them."""

import itertools
import json
import os
import random
import re

import pytest
import torch
from checked_data import Encoder, captions, captions_in, checked
from data_folders import picture, write_clean
from fewstep.errors import FewStepError
from fewstep.training.data.dataset import Dataset
from fewstep.training.data.saved_prompts import gather_prompts
from fewstep.training.data.sources import DEFAULT_PROMPTS
from PIL import Image

import nodes

PROMPTS = ["a bag, red", "a coat", 'the "OPEN" sign']


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt\na bag, red\n\na coat\n"the ""OPEN"" sign"'),
        ("a.CSV", 'My list\nId;Prompt;Negative prompt\n1;a bag, red;ugly\n;;\n2;a coat\n3;the "OPEN" sign;'),
        ("a.tsv", "Prompt\tCategory\n" + "\n".join(f"{prompt}\tx" for prompt in PROMPTS)),
        ("a.jsonl", "\n".join(json.dumps({"Text": prompt, "seed": 1}) for prompt in PROMPTS)),
        ("a.jsonl", "\n".join(map(json.dumps, PROMPTS))),
        ("a.json", json.dumps(PROMPTS)),
        ("a.json", f"```json\n{json.dumps(PROMPTS)}\n```"),
        ("a.jsonl", "\n".join(["```", *map(json.dumps, PROMPTS), "```"])),
        ("a.csv", "\n".join(["```csv", "prompt", *PROMPTS, "```", ""])),
        ("a.csv", "\n".join(["prompt", *PROMPTS, "Total: 3 prompts"])),
        ("a.csv", "\n".join(["prompt;uses", *(f"{prompt};1" for prompt in PROMPTS), "TOTAL;3"])),
        ("a.tsv", "\n".join(["id\tprompt", *(f"1\t{prompt}" for prompt in PROMPTS), "Grand total\t3"])),
        ("a.json", json.dumps({"prompts": PROMPTS})),
        ("a.csv", "Prompts\n" + "\n".join(PROMPTS)),
        ("a.txt", "a bag, red --n blurry --w 768\na coat --ar 2:3 --v 6\n" + PROMPTS[2]),
        (
            "a.txt",
            """--prompt "a bag, red" --negative_prompt "coat"\n--steps 9 --prompt a coat --seed 1\n""" + PROMPTS[2],
        ),
        ("a.txt", f"a bag, red --negative_prompt coat\n--prompt=a coat\n--prompt '{PROMPTS[2]}' --cfg_scale 7"),
        (
            "captions_val2017.json",
            json.dumps(
                {
                    "images": [{"id": 9, "file_name": "9.jpg"}],
                    "annotations": [{"image_id": 9, "id": 1, "caption": f"{prompt} \n"} for prompt in PROMPTS],
                }
            ),
        ),
    ],
)
def test_a_table_of_prompts_is_its_plain_list(tmp_path, name, text):
    assert checked(write(tmp_path / name, text)).digest() == "3 items, 75e8b67a24240d58"


@pytest.mark.parametrize("cell", ['"OPEN" on a door', '"""OPEN"" on a door"'])
@pytest.mark.parametrize("rest", ["\tid", ""])
def test_a_tsv_row_may_open_with_a_quote_mark(tmp_path, cell, rest):
    assert captions(write(tmp_path / "a.tsv", f"prompt{rest}\n{cell}{rest}\nbag{rest}")) == ['"OPEN" on a door', "bag"]


def test_a_row_of_sums_is_named_as_skipped_and_an_older_run_keeps_it(tmp_path):
    dataset = checked(path := write(tmp_path / "a.csv", "prompt\ntotal eclipse 2024\nTotal\n```"))
    assert (captions_in(dataset), dataset.findings.skipped) == (["total eclipse 2024"], [f"{path}, line 3"])
    older = Dataset(dataset.config.model_copy(update={"prompt_template": None}), tmp_path, Encoder())
    older.check()
    assert len(older) == 3


def test_options_that_are_left_out_are_told(tmp_path):
    dataset = checked(write(tmp_path / "a.txt", "bag --n blurry\ncoat --w 768\na hat --and no more"))
    assert captions_in(dataset) == ["a hat --and no more", "bag", "coat"]
    assert ["--n and --w are left out" in note for note in dataset.findings.notes] == [True]


def test_a_folder_of_text_files(tmp_path):
    write(tmp_path / "one.TXT", "a bag, red\r\n")
    write(tmp_path / "more/list.txt", "a __thing__\n")
    write(tmp_path / "more/table.csv", 'prompt\nthe "OPEN" sign')
    write(tmp_path / "wildcards/thing.txt", "coat")
    write(tmp_path / "README.txt", "These are my prompts.")
    assert captions(tmp_path) == PROMPTS
    assert checked(tmp_path).findings.skipped == [str(tmp_path / "README.txt")]


def test_a_stray_text_file_does_not_replace_uncaptioned_pictures(tmp_path):
    picture(0).save(tmp_path / "a.png")
    write(tmp_path / "notes.txt", "shot in May")
    with pytest.raises(FewStepError, match="has a caption"):
        checked(tmp_path)


def test_a_table_meant_for_images_is_not_taken_for_prompts(tmp_path):
    folder = write_clean(tmp_path / "set")
    with pytest.raises(FewStepError, match="line 2: img names an image"):
        checked(write(folder / "metadata.csv", "img,text\n0.png,a"))
    write(folder / "metadata.csv", "id,text\n0,a")
    with pytest.raises(FewStepError, match="no column names the images"):
        checked(folder)
    assert captions(folder / "metadata.csv") == ["a"]
    write(folder / "metadata.csv", "Caption\nfile_name,text\n0.png,a")
    assert checked(folder / "metadata.csv").has_images
    write(tmp_path / "other/metadata.csv", "prompt\nb")
    with pytest.raises(FewStepError, match="both images and a table of prompts"):
        checked(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("```text\nbag\n```", ["bag"]),
        ("a {bag|coat}", ["a bag", "a coat"]),
        ("{|a {red|blue}} bag", ["a blue bag", "a red bag", "bag"]),
        ("__Clothes__, __sub/hue__", [f"{a}, red" for a in ("bag", "long coat", "red hat", "short coat")]),
        ("__SUB/*__ hat\n__*/hue__ bag", ["blue hat", "red bag", "red hat"]),
        ("# all\n  #bags\nbag # why\n// no\ncoat // no\n/* a\nb */ hat", ["bag", "coat", "hat"]),
        ("#1 dad at https://a.b in #ff0000", ["#1 dad at https://a.b in #ff0000"]),
        (r"\# \{a\|b\} \__init__ \(x\)", [r"# {a|b} __init__ \(x\)"]),
        ('{"a": {"b": 1}} a|b ^__^ o__o x__y__z {{c} :}', ['{"a": {"b": 1}} a|b ^__^ o__o x__y__z {{c} :}']),
    ],
)
def test_wildcards_and_comments(tmp_path, text, expected):
    write(tmp_path / "Wildcards/clothes.txt", "# mine\nbag\n\n{long|short} coat\n__sub/hue__ hat")
    (tmp_path / "Wildcards/sub").mkdir()
    (tmp_path / "Wildcards/sub/hue.txt").write_bytes("red\r\n".encode("utf-16"))
    write(tmp_path / "Wildcards/sub/more/hues.txt", "blue")
    assert captions(write(tmp_path / "a.txt", text)) == expected


@pytest.mark.parametrize("seed", range(4))
def test_choices_give_every_combination(tmp_path, seed):
    rng = random.Random(seed)
    groups = [[f"w{n}" for n in rng.sample(range(99), rng.randint(2, 5))] for _ in range(rng.randint(1, 4))]
    line = " ".join("{" + "|".join(group) + "}" for group in groups)
    assert captions(write(tmp_path / "a.txt", line)) == sorted(map(" ".join, itertools.product(*groups)))


def test_too_many_combinations_give_a_fair_sample_that_never_changes(tmp_path):
    path = write(tmp_path / "a.txt", "{a|b}" * 80)
    assert all(400 < letters.count("a") < 600 for letters in zip(*captions(path), strict=True))
    assert checked(path).digest() == "1000 items, f248bf99ef423a80"


def test_a_wildcard_just_over_the_limit_gives_the_limit_and_an_older_run_keeps_its_prompts(tmp_path):
    write(tmp_path / "wildcards/things.txt", "\n".join(f"thing {number}" for number in range(1081)))
    path = write(tmp_path / "a.txt", '__things__\n--prompt "bag"')
    assert len(captions(path)) == 1001
    older = Dataset(checked(path).config.model_copy(update={"prompt_template": None}), tmp_path, Encoder())
    older.check()
    assert older.digest() == "640 items, 5aed6b96ad28cdfe"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a <lora:style:0.8>", "<lora:style:0.8> loads nothing"),
        ("--negative_prompt coat", "options but no prompt"),
        ("__gone__", "__gone__ needs the file"),
        ("__gone/*__", "__gone/*__ needs the file"),
        ("a {bag|coat", "never closed"),
        ("{2$$a|b|c}", "not supported"),
        ("{0.5::a|b}", "not supported"),
        ("__loop__", "uses itself (in loop.txt)"),
        ("__empty__", "has no options"),
        ("__d20__", "expands past the limit"),
        ("{" * 5000, "nest past the limit"),
        ("a" * 70_000, "over the limit of 65,536 characters"),
    ],
    ids=lambda value: value[:16],
)
def test_a_prompt_that_cannot_be_honoured_is_refused_by_line(tmp_path, line, message):
    files = {"loop": "a __loop__", "empty": "# nothing", "d0": "{|}"}
    for name, text in (files | {f"d{n + 1}": f"__d{n}__ __d{n}__" for n in range(20)}).items():
        write(tmp_path / f"wildcards/{name}.txt", text)
    with pytest.raises(FewStepError, match="a.txt, line 2: .*" + re.escape(message)):
        checked(write(tmp_path / "a.txt", f"fine\n{line}"))


@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "prompt\n")])
def test_wildcards_past_the_limit_are_refused(tmp_path, name, header, monkeypatch):
    monkeypatch.setattr("fewstep.training.data.wildcards.MAX_EXPANDED", 2000)
    assert len(checked(write(tmp_path / name, header + ("{a|b}" * 10 + "\n") * 2))) == 2000
    with pytest.raises(FewStepError, match=f"{name}, line .*limit of 2,000 prompts"):
        checked(write(tmp_path / name, header + ("{a|b}" * 10 + "\n") * 3))


def test_captions_of_images_stay_literal(tmp_path):
    assert captions(write_clean(tmp_path / "set", ["# {a|b} __c__"])) == ["# {a|b} __c__"]


@pytest.mark.parametrize("link", ["set/wildcards/w.txt", "set/wildcards", "set/more.txt", "set/a.png", "set/sub", None])
def test_prompts_never_come_from_outside_the_allowed_folder(tmp_path, link):
    inside, outside = tmp_path / "input", write(tmp_path / "outside/w.txt", "private")
    write(inside / "set/a.txt", "__w__" if link else "__x/../../../../outside/w__")
    write(inside / "wildcards/w.txt", "public")
    if link:
        (inside / link).parent.mkdir(exist_ok=True)
        os.symlink(outside if "." in link else outside.parent, inside / link)
    for data in [inside / "set", inside / "set/a.txt"][: 2 if "wildcards" in (link or "wildcards") else 1]:
        with pytest.raises(FewStepError, match="leads outside"):
            checked(data, confine_to=inside)


def test_a_list_outside_the_allowed_folder_takes_its_wildcards_from_inside(tmp_path):
    write(tmp_path / "input/wildcards/w.txt", "public")
    write(tmp_path / "run/wildcards/w.txt", "private")
    assert captions(write(tmp_path / "run/a.txt", "__w__"), confine_to=tmp_path / "input") == ["public"]


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def save_as_comfyui(folder, graph, size=(32, 32)):
    saver = nodes.SaveImage()
    saver.output_dir = str(folder)
    saver.save_images(torch.zeros(1, size[1], size[0], 3), prompt=graph)


BAG = {"p": node("CLIPTextEncode", text="a bag", clip=["c", 1]), "n": node("CLIPTextEncode", text="ugly")}


def sampler(positive, negative=("n", 0)):
    return {"s": node("KSampler", model=["c", 0], positive=positive, negative=negative)}


SAMPLER = sampler(["p", 0])
GRAPHS = {
    "plain": BAG | SAMPLER,
    "controlnet": BAG
    | {"c": node("ControlNetApplyAdvanced", positive=["p", 0], negative=["n", 0])}
    | sampler(["c", 0], ["c", 1]),
    "switch": BAG
    | sampler(["w", 0])
    | {"w": node("ComfySwitchNode", switch=["b", 0], on_false=["n", 0], on_true=["p", 0])}
    | {"b": node("PrimitiveBoolean", value=True)},
    "switched_text": SAMPLER
    | {"p": node("CLIPTextEncode", text=["w", 0]), "t": node("PrimitiveString", value="a bag")}
    | {"w": node("ComfySwitchNode", switch=False, on_false=["a", 0], on_true=["m", 0]), "m": node("Rewriter", seed=1)}
    | {"a": node("Any Switch (rgthree)", any_03=["m", 0], any_02=["i", 0])}
    | {"i": node("ImpactSwitch", select=2, input1=["m", 0], input2=["t", 0])},
    "image_saver": BAG | SAMPLER | {"o": node("Image Saver", images=["d", 0], positive="unknown", negative="unknown")},
    "efficient": sampler(["l", 1], ["l", 2]) | {"l": node("Efficient Loader", positive="a bag", negative="ugly")},
    "pipe": {"l": node("easy a1111Loader", ckpt_name="m", positive="a bag"), "s": node("easy kSampler", pipe=["l", 0])},
    "flux": BAG
    | {"g": node("FluxGuidance", conditioning=["p", 0]), "s": node("BasicGuider", conditioning=["g", 0])}
    | {"p": node("CLIPTextEncodeFlux", clip_l="bag", t5xxl="a bag")},
    "joined": BAG
    | SAMPLER
    | {"p": node("CLIPTextEncode", text=["j", 0]), "t": node("PrimitiveStringMultiline", value="bag <lora:x:1>")}
    | {"j": node("StringConcatenate", string_a="a", string_b=["t", 0], delimiter=" ")},
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_saved_picture_gives_its_positive_prompt(tmp_path, name):
    save_as_comfyui(tmp_path, GRAPHS[name])
    [png] = tmp_path.iterdir()
    assert captions(png) == captions(tmp_path) == ["a bag"]


def test_concatenated_conditioning_is_one_prompt_and_a_webp_holds_it_too(tmp_path):
    graph = BAG | sampler(["j", 0]) | {"r": node("CLIPTextEncode", text="red, ", clip=["c", 1])}
    graph["j"] = node("ConditioningConcat", conditioning_from=["r", 0], conditioning_to=["p", 0])
    exif = Image.Exif()
    exif[0x0110] = f"prompt:{json.dumps(graph)}"
    Image.new("RGB", (52, 76)).save(tmp_path / "a.webp", exif=exif)
    assert captions(tmp_path) == ["a bag, red"]
    assert list(checked(tmp_path, resolution=1024).buckets()) == [(832, 1216)]


def test_an_output_folder_gives_each_prompt_once_at_its_shape(tmp_path):
    for size in ((832, 1216), (832, 1216), (64, 64)):
        save_as_comfyui(tmp_path, GRAPHS["plain"], size)
    computed = {"p": node("CLIPTextEncode", text=["m", 0]), "m": node("Rewriter", prompt="be brief", seed=1)}
    looped = {"p": node("CLIPTextEncode", text=["j", 0]), "j": node("Text", populated_text=["j", 0])}
    for graph in (BAG | SAMPLER | computed, SAMPLER | looped, SAMPLER, ["no graph"], None):
        save_as_comfyui(tmp_path, graph)
    dataset = checked(tmp_path, resolution=1024)
    assert (dataset.has_images, captions_in(dataset)) == (False, ["a bag"])
    assert dataset.buckets() == {(832, 1216): range(1, 2), (1024, 1024): range(2, 3)}
    assert len(dataset.findings.skipped) == 5
    assert checked(tmp_path, task="upscale").has_images


def test_gathering_gives_the_newest_prompts_of_one_model_as_a_list_reads_them(tmp_path):
    odd = '{"a": "b|c"} __d__ #e # f {g|h}'
    saved = [("XL\\Mine.safetensors", "a bag"), ("other.safetensors", "a hat"), ("mine.safetensors", odd)]
    for number, (model, words) in enumerate([*saved, saved[0]]):
        graph = SAMPLER | {"p": node("CLIPTextEncode", text=words), "c": node("Loader", ckpt_name=model)}
        (folder := tmp_path / f"output/{number}").mkdir(parents=True)
        save_as_comfyui(folder, graph)
        os.utime(next(folder.iterdir()), (number, number))
    write(tmp_path / "output/broken.png", "no picture")
    lines = gather_prompts(tmp_path / "output", ["sdxl/mine.safetensors"])
    assert len(lines) == 2 and lines[0] == "a bag"
    assert captions(write(tmp_path / "list.txt", "\n".join(lines))) == ["a bag", odd]
    assert gather_prompts(tmp_path / "absent", ["mine.safetensors"]) == []


def test_the_template_goes_around_each_prompt_and_repeats_nothing(tmp_path):
    path = write(tmp_path / "a.txt", "a {bag|coat}\nMyChar on a hill, 8k\nnot mychars")
    assert captions(path, prompt_template="mychar, a photo of {prompt}, 8k") == [
        "a photo of MyChar on a hill, 8k",
        "mychar, a photo of a bag, 8k",
        "mychar, a photo of a coat, 8k",
        "mychar, a photo of not mychars, 8k",
    ]


@pytest.mark.parametrize(
    ("own", "others"),
    [((1024, 1024), [(832, 1216), (1216, 832)]), ((832, 1216), [(960, 960), (1216, 832)])],
)
def test_half_of_the_prompts_train_at_other_shapes(tmp_path, own, others):
    path = write(tmp_path / "a.txt", "\n".join(map(str, range(40))))
    dataset = checked(path, sizes=[own], vary_aspect=True)
    assert {size: len(items) for size, items in dataset.buckets().items()} == {own: 20} | dict.fromkeys(others, 10)
    assert all(dataset.inputs(number)[1] == size for size, items in dataset.buckets().items() for number in items)
    assert dataset.digest() == checked(path, sizes=[own]).digest()


def test_sizes_train_every_prompt_at_every_size(tmp_path):
    path = write(tmp_path / "a.txt", "bag\ncoat")
    dataset = checked(path, sizes=[(1024, 1024), (832, 1216), (1024, 1024)])
    assert dataset.buckets() == {(832, 1216): range(1, 3), (1024, 1024): range(3, 5)}
    assert [dataset.inputs(number)[:2] for number in (2, 3)] == [("coat", (832, 1216)), ("bag", (1024, 1024))]
    assert dataset.digest() == checked(path, sizes=[(832, 1216), (1024, 1024)]).digest()
    assert dataset.digest() != checked(path, sizes=[(1216, 832), (1024, 1024)]).digest()


def test_the_default_prompts_are_many_distinct_and_read_as_written():
    lines = [line for line in DEFAULT_PROMPTS.read_text("utf-8").splitlines() if line and line[0] != "#"]
    assert captions(DEFAULT_PROMPTS) == sorted(lines)
    assert len(lines) > 250
