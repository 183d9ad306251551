"""An adapter in graphs that were not made for it: stock samplers, core's patches, Load LoRA and merged checkpoints."""

import asyncio
import dataclasses
import shutil

import comfy.k_diffusion.sampling
import comfy.sd
import folder_paths
import pytest
import tiny
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_model_merging import ModelMergeSimple
from fewstep.adapter_file import read_adapter_info, write_adapter
from fewstep.errors import FewStepError
from fewstep.files import read_tensors
from fewstep.host.builtin import demo
from fewstep.host.sampling import passes
from fewstep.host.sampling.adapters import apply_adapter, loaded_adapter
from fewstep.host.sampling.teacher_match import describe_loras
from fewstep.nodes.loaders import FewStepFlashLoader
from fewstep.nodes.samplers import FewStepFlashSampler, FewStepGuidedShortcutSampler, FewStepShortcutSampler
from random_adapters import LOWERED, random_adapter
from safetensors.torch import load_file, save_file
from support import close, each_family, prompt

import nodes

METHODS = {"flash": (FewStepFlashSampler, "lcm"), "shortcut": (FewStepShortcutSampler, "euler")}
FILES = {method: demo.FOLDER / f"demo_{method}.safetensors" for method in METHODS}
each_method = pytest.mark.parametrize("method", METHODS)
BAG, COAT = (demo.DemoClip().encode_from_tokens_scheduled(demo.CLASSES.index(name)) for name in ("bag", "coat"))
DEMO = {"positive": BAG, "negative": COAT, "latent": {"samples": torch.zeros(1, 4, 14, 14)}}


@pytest.fixture(autouse=True)
def same_fresh_noise(monkeypatch):
    """Our Flash sampler and `lcm` draw from different generators."""

    def noise(like):
        return torch.randn(like.shape, generator=torch.Generator().manual_seed(1)).to(like)

    monkeypatch.setattr(passes, "ImageNoise", lambda *_: noise)
    monkeypatch.setattr(comfy.k_diffusion.sampling, "default_noise_sampler", lambda x, **_: lambda *_: noise(x))


@torch.no_grad()
def ksampler(model, sampler, cfg=1.0, scheduler="simple", steps=4, inputs=DEMO, **more):
    return nodes.common_ksampler(model, 3, steps, cfg, sampler, scheduler, **inputs | more)[0]["samples"]


def ours(model, method, steps=4, inputs=DEMO, **more):
    node = METHODS[method][0]
    return node.execute(model, inputs["positive"], inputs["latent"], 3, steps, 1.0, **more).result[0]["samples"]


def student(method, base=None, strength=1.0, **more):
    return apply_adapter(base or demo.load_demo(), FILES[method], strength, method, **more)


def load_lora(model, path):
    return comfy.sd.load_lora_for_models(model, None, load_file(path), 1, 0)[0]


def tiny_adapter(folder, name, method, **recorded):
    base, side = tiny.build(name), tiny.side(name) // 8
    recorded |= {"placement": LOWERED[method]} if name == "sd15" else {}
    path = random_adapter(base, folder / "adapter.safetensors", method, **recorded)
    return path, {"positive": prompt(), "negative": prompt("fog"), "latent": {"samples": torch.zeros(1, 4, side, side)}}


@pytest.fixture
def loras(tmp_path, monkeypatch):
    """models/loras, with the demo's two adapters in it."""
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", ([str(tmp_path)], {".safetensors"}))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    for path in FILES.values():
        shutil.copy(path, tmp_path)
    return tmp_path


@each_method
@pytest.mark.parametrize("wrong", [{"cfg": 8.0}, {"sampler": "dpmpp_2m"}], ids=str)
def test_a_stock_sampler_stops_with_a_cure_that_works(method, wrong):
    model, sampler = student(method), METHODS[method][1]
    with pytest.raises(FewStepError, match="set cfg to 1.$" if "cfg" in wrong else f"set the sampler to {sampler}.$"):
        ksampler(model, **{"sampler": sampler} | wrong)
    assert close(ksampler(model, sampler), ours(model, method), 1e-4)


def test_another_trainers_lora_runs_with_its_own_sampler(tmp_path):
    save_file(load_file(FILES["flash"]), path := tmp_path / "lightning.safetensors")
    for settings in (("euler", 1.0, "sgm_uniform"), ("ddim", 1.5, "ddim_uniform")):
        loaded = ksampler(apply_adapter(demo.load_demo(), path, 1, "flash"), *settings)
        assert torch.equal(loaded, ksampler(load_lora(demo.load_demo(), path), *settings))


@each_method
def test_a_guider_patch_that_was_learnt_is_not_applied_again(method, tmp_path):
    def doubled(model):
        model.set_model_sampler_post_cfg_function(lambda given: 2 * given["denoised"], disable_cfg1_optimization=True)
        return model

    path, inputs = tiny_adapter(tmp_path, "sd3", method, distilled={"sampler_post_cfg_function": "CFGNorm"})
    plain, patched = (apply_adapter(base, path, 1, method) for base in (tiny.build("sd3"), doubled(tiny.build("sd3"))))
    assert torch.equal(ours(patched, method, 2, inputs), ours(plain, method, 2, inputs))
    assert "sampler_post_cfg_function" in patched.model_options
    path, _ = tiny_adapter(tmp_path, "sd3", method)
    unlearnt = ours(doubled(apply_adapter(tiny.build("sd3"), path, 1, method)), method, 2, inputs, negative=prompt())
    assert not close(unlearnt, ours(plain, method, 2, inputs), 0.1)


@each_method
def test_cfg_override_does_not_guide_a_student_again(method):
    node = getattr(pytest.importorskip("comfy_extras.nodes_custom_sampler"), "CFGOverride", None)
    if node is None:
        pytest.skip("This ComfyUI has no CFGOverride")
    base, sampler = node.execute(demo.load_demo(), 5.0, 0.0, 0.6).result[0], METHODS[method][1]
    assert torch.equal(ksampler(student(method, base), sampler), ksampler(student(method), sampler))
    assert not close(ksampler(base, sampler), ksampler(demo.load_demo(), sampler), 0.01)


def test_the_loader_names_the_nodes_to_take_out(loras, caplog):
    base = tiny.build("sd3")
    random_adapter(base, loras / "learnt.safetensors", "flash", distilled={"sampler_post_cfg_function": "CFGNorm"})
    with caplog.at_level("INFO"):
        FewStepFlashLoader.execute(base, "learnt.safetensors", 1.0)
    assert "Has learnt CFGNorm: take those nodes out" in caplog.text


@each_method
def test_at_strength_0_a_model_is_its_base(method, tmp_path):
    path, inputs = tiny_adapter(tmp_path, "sd15", method)
    base = tiny.build("sd15")
    off, plain = (
        ksampler(model, "euler", 8.0, inputs=inputs) for model in (apply_adapter(base, path, 0, method), base)
    )
    assert close(off, plain, 1e-4)


def test_guidance_on_the_patch_is_the_slider():
    by_slider = FewStepGuidedShortcutSampler.execute(student("shortcut"), BAG, DEMO["latent"], 3, 4, 1.0, 4.0)
    assert close(ksampler(student("shortcut", guidance=4.0), "euler"), by_slider.result[0]["samples"], 1e-4)
    assert not close(ksampler(student("shortcut"), "euler"), by_slider.result[0]["samples"], 0.01)


@each_method
def test_an_adapter_is_never_applied_twice(method):
    with pytest.raises(FewStepError, match="in this model twice: remove the Load LoRA"):
        student(method, load_lora(demo.load_demo(), FILES[method]))
    with pytest.raises(FewStepError, match="in this model twice"):
        ours(load_lora(student(method), FILES[method]), method)
    merge = ModelMergeSimple().merge
    with pytest.raises(FewStepError, match="in this model twice"):
        student(method, merge(demo.load_demo(), load_lora(demo.load_demo(), FILES[method]), 0.5)[0])
    assert close(ours(merge(student(method), student(method), 0.5)[0], method), ours(student(method), method), 1e-3)


def test_a_flash_file_in_load_lora_does_not_stack(loras):
    def with_flash(model):
        return load_lora(model, FILES["flash"])

    with pytest.raises(FewStepError, match="demo_flash.safetensors is in this model twice"):
        ours(with_flash(with_flash(demo.load_demo())), "flash")
    for graph in (
        lambda: student("shortcut", with_flash(demo.load_demo())),
        lambda: ksampler(with_flash(student("shortcut")), "euler"),
    ):
        with pytest.raises(FewStepError, match="demo_flash.safetensors.* do not stack"):
            graph()
    of_teacher = read_adapter_info(FILES["shortcut"]).model_copy(
        update={"loras": describe_loras({FILES["flash"].name: 1})}
    )
    write_adapter(path := loras / "fewer.safetensors", read_tensors(FILES["shortcut"]), of_teacher)
    assert ours(apply_adapter(with_flash(demo.load_demo()), path, 1, "shortcut"), "shortcut").isfinite().all()


def test_load_lora_passes_only_an_adapter_that_needs_nothing_else(loras):
    for method in METHODS:
        with pytest.raises(FewStepError, match="replace Load LoRA with FewStep Shortcut Patch"):
            ours(load_lora(demo.load_demo(), FILES["shortcut"]), method)
    plain = load_lora(demo.load_demo(), FILES["flash"])
    for steps in (4, 32):
        assert torch.equal(ours(plain, "flash", steps), ours(student("flash"), "flash", steps))
    info = read_adapter_info(FILES["flash"])
    placed = info.model_copy(update={"placement": dataclasses.replace(info.placement, top=0.9)})
    write_adapter(loras / FILES["flash"].name, read_tensors(FILES["flash"]), placed)
    with pytest.raises(FewStepError, match="replace Load LoRA with FewStep Flash Loader"):
        ours(load_lora(demo.load_demo(), FILES["flash"]), "flash")


def saved_and_loaded(model, path):
    comfy.sd.save_checkpoint(str(path), model)
    again = demo.load_demo()
    weights = {name.removeprefix("model.diffusion_model."): weight for name, weight in load_file(path).items()}
    again.model.diffusion_model.load_state_dict(weights)
    return again


@each_method
@torch.no_grad()
def test_a_merged_checkpoint_gives_the_same_picture(method, tmp_path):
    merged = saved_and_loaded(load_lora(demo.load_demo(), FILES[method]), tmp_path / "merged.safetensors")
    assert close(ours(student(method, merged), method), ours(student(method), method), 1e-3)
    if method == "flash":
        with pytest.raises(FewStepError, match="at strength 0 if it is merged in"):
            ours(merged, method)
        assert close(ours(student(method, merged, 0), method), ours(student(method), method), 1e-3)
    styled = comfy.sd.load_lora_for_models(demo.load_demo(), None, tiny.style_lora(merged), 0.3, 0)[0]
    assert not loaded_adapter(student(method, saved_and_loaded(styled, tmp_path / "styled.safetensors"))).was_merged


@torch.no_grad()
def test_a_shortcut_model_is_not_saved_without_its_embedding(tmp_path):
    base = demo.load_demo()
    with pytest.raises(FewStepError, match="Save the model from before FewStep Shortcut Patch"):
        comfy.sd.save_checkpoint(str(tmp_path / "a.safetensors"), student("shortcut", base))
    again = saved_and_loaded(base, tmp_path / "b.safetensors")
    assert close(ksampler(again, "euler"), ksampler(demo.load_demo(), "euler"), 1e-6)


def test_a_shortcut_model_leaves_out_a_graph_that_was_compiled_without_its_embedding(monkeypatch):
    def stale(model, **_):
        graph = torch.nn.Module()
        graph.forward = lambda *_, **__: pytest.fail("The compiled graph ran")
        return graph

    expected, base = ours(student("shortcut"), "shortcut"), demo.load_demo()
    monkeypatch.setattr(torch, "compile", stale)
    set_torch_compile_wrapper(base, "inductor")
    assert torch.equal(ours(student("shortcut", base), "shortcut"), expected)


def test_a_distant_fine_tune_can_be_tried():
    far = demo.load_demo()
    tiny.randomise(far.model.diffusion_model)
    with pytest.raises(FewStepError, match="turn off check_base"):
        student("flash", far)
    assert student("flash", far, check_base=False).patches


def test_a_lora_may_change_biases_and_whole_weights(tmp_path):
    layer = "diffusion_model.final_layer.linear"
    tensors = load_file(FILES["flash"]) | {f"{layer}.diff_b": torch.full((16,), 0.1)}
    tensors[f"{layer}.diff"] = torch.full((16, 128), 0.001)
    save_file(tensors, tmp_path / "a.safetensors")
    result = ours(apply_adapter(demo.load_demo(), tmp_path / "a.safetensors", 1, "flash"), "flash")
    assert close(result, ours(load_lora(demo.load_demo(), tmp_path / "a.safetensors"), "flash"), 1e-5)
    assert not close(result, ours(student("flash"), "flash"), 0.01)


@pytest.fixture(scope="module")
def model_nodes():
    """Core's nodes that take and return a MODEL, each as a function of it, if their other inputs need no file."""
    asyncio.run(nodes.init_builtin_extra_nodes())
    found = {}
    for name, node in nodes.NODE_CLASS_MAPPINGS.items():
        if "MODEL" not in node.RETURN_TYPES or name == "TorchCompileModel" or name.startswith("Train"):
            continue
        inputs = node.INPUT_TYPES().get("required", {})
        values = {key: default_of(*spec) for key, spec in inputs.items() if spec[0] != "MODEL"}
        if len(values) < len(inputs) and None not in values.values():
            found[name] = node, values, inputs.keys() - values.keys()
    return found


def default_of(kind, options=None):
    options = options or {}
    choices = kind if isinstance(kind, list) else options.get("options")
    return options.get("default", choices[0] if choices else {"CONDITIONING": prompt("sky")}.get(str(kind)))


def patched_by(model, node, values, sockets):
    result = getattr(node(), node.FUNCTION)(**values | dict.fromkeys(sockets, model))
    return getattr(result, "result", result)[list(node.RETURN_TYPES).index("MODEL")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), [("sd15", "shortcut"), ("flux", "flash")])
def test_every_model_node_does_under_our_samplers_what_it_does_under_ksampler(name, method, model_nodes, tmp_path):
    path, inputs = tiny_adapter(tmp_path, name, method)
    base, sampler, compared = tiny.build(name), METHODS[method][1], set()
    loaded = apply_adapter(base, path, 1, method)
    for title, node in model_nodes.items():
        # The merge nodes for each architecture differ only in their sliders.
        if title.startswith("ModelMerge") and len(node[1]) > 3:
            continue
        try:
            teacher = patched_by(base, *node)
            if not ksampler(teacher, sampler, steps=2, inputs=inputs).isfinite().all():
                continue
        except Exception:
            continue
        for order in (lambda: apply_adapter(teacher, path, 1, method), lambda: patched_by(loaded, *node)):  # noqa: B023
            try:
                model = order()
                torch.manual_seed(0)
                expected = ksampler(model, sampler, steps=2, inputs=inputs)
            except FewStepError:
                continue
            reads_negative = model.model_options.get("disable_cfg1_optimization")
            if reads_negative:
                with pytest.raises(FewStepError, match="reads the negative prompt"):
                    ours(model, method, 2, inputs)
            torch.manual_seed(0)
            result = ours(model, method, 2, inputs, negative=inputs["negative"] if reads_negative else None)
            assert close(result, expected, 5e-3), title
            compared.add(title)
    assert compared >= {"ModelMergeSimple", "CFGZeroStar", "DifferentialDiffusion", "RescaleCFG"}
    assert len(compared) > 20


@each_family
def test_a_negative_prompt_acts_through_nag_or_is_refused(name, tmp_path):
    nag = pytest.importorskip("comfy_extras.nodes_nag").NAGuidance
    path, inputs = tiny_adapter(tmp_path, name, "flash")
    model = nag.execute(apply_adapter(tiny.build(name), path, 1, "flash"), 5.0, 0.5, 1.5).result[0]
    if name not in ("sd15", "sdxl", "sdxl_v", "flux", "schnell", "flux2", "klein", "chroma"):
        with pytest.raises(FewStepError, match="cannot act on this kind of model"):
            ours(model, "flash", 1, inputs, negative=prompt("fog"))
        return
    fog, rain = (ours(model, "flash", 1, inputs, negative=prompt(text)) for text in ("fog", "rain"))
    assert not close(fog, rain, 1e-4)
    if name == "chroma":
        with pytest.raises(FewStepError, match="ran the two prompts apart"):
            ksampler(model, "lcm", steps=1, inputs=inputs, negative=prompt("a long and rambling negative prompt"))
