"""The census can tell a misread graph, and each kind of fault that it found stays fixed."""

import comfy.samplers
import comfy.supported_models
import pytest
import torch
from benchmark import census_loaders, census_trial
from fewstep.errors import FewStepError
from fewstep.host.capture import teacher
from fewstep.host.capture.choice import choose_sampler
from fewstep.host.capture.packs import load_nodes
from fewstep.host.capture.prompt_inputs import Place
from fewstep.host.capture.sampler import RolloutSampler
from graphs import ksampler, saving, text
from harness import Node

import nodes as stock

needs_new_nodes = pytest.mark.skipif(not hasattr(comfy.supported_models, "MiniMaxH3"), reason="an older ComfyUI")
LOADER = Node("CheckpointLoaderSimple", ckpt_name="sd3.safetensors")
CLIP, VAE = LOADER[1], LOADER[2]
PICTURE = Node("LoadImage", image="own.png")


def model_file(name):
    return Node("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")


def vae_file(name):
    return Node("VAELoader", vae_name=f"{name}.safetensors")


@pytest.fixture
def outcome(tmp_path):
    def of(sampler, vae=VAE):
        graph = saving(sampler, vae).graph()
        load_nodes({node["class_type"] for node in graph.values()})
        with census_loaders.standing_in(tmp_path):
            return census_trial.try_template(graph, tmp_path)[:2]

    return of


def test_the_census_finds_a_prompt_in_the_wrong_place_and_a_wrong_pass(outcome, monkeypatch):
    first = ksampler(LOADER, CLIP)
    graph = ksampler(LOADER, CLIP, latent_image=first, denoise=0.5)
    assert outcome(graph) == ("trains", "")
    ids = {node["inputs"].get("text") or node["class_type"]: key for key, node in graph.graph().items()}
    monkeypatch.setattr(teacher, "choose_prompt", lambda *_: [Place(ids["blurry"], "text")])
    monkeypatch.setattr("fewstep.host.capture.reading.choose_sampler", lambda *_: ids["KSampler"])
    assert outcome(graph) == ("misread", "it is a later pass, the prompt does not reach the encoder, the negative")


def test_the_census_finds_a_dropped_sampler_but_not_one_that_the_plan_replaces(outcome, monkeypatch):
    assert outcome(ksampler(LOADER, CLIP, sampler_name="euler_ancestral", steps=12)) == ("trains", "")
    euler = RolloutSampler(comfy.samplers.sampler_object("euler"))
    monkeypatch.setattr(teacher, "choose_rollout_sampler", lambda *_, **__: euler)
    found = outcome(ksampler(LOADER, CLIP, sampler_name="heun"))
    assert found == ("misread", "another sampler with no word, the finished latent")


def test_samplers_that_differ_only_in_prompt_and_picture_are_one_teacher():
    def pair(**changes):
        latent = Node("VAEEncode", pixels=Node("LoadImage", image="other.png"), vae=VAE)
        own = Node("ReferenceLatent", conditioning=text(CLIP, "bag"), latent=Node("VAEEncode", pixels=PICTURE, vae=VAE))
        other = Node("ReferenceLatent", conditioning=text(CLIP, "coat"), latent=latent)
        samplers = ksampler(LOADER, CLIP, positive=own), ksampler(LOADER, CLIP, positive=other, seed=1, **changes)
        return Node("Both", a=saving(samplers[0], VAE), b=saving(samplers[1], VAE)).graph()

    assert pair()[choose_sampler(pair())]["inputs"]["seed"] == 0
    for change in ({"negative": "dull"}, {"cfg": 4.0}):
        with pytest.raises(FewStepError, match="several samplers"):
            choose_sampler(pair(**change))


class Shaken:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "shake"
    INPUT_TYPES = staticmethod(lambda: {"required": {"conditioning": ("CONDITIONING",)}})

    def shake(self, conditioning):
        return ([[embedding + torch.randn_like(embedding), extras] for embedding, extras in conditioning],)


def unseeded():
    return ksampler(LOADER, CLIP, positive=Node("Shaken", conditioning=text(CLIP, "bag"))), VAE


def picked_from_a_list():
    """A viewer turns a number into text, which picks a line to go before the prompt."""
    number = Node("PreviewAny", source=Node("PrimitiveInt", value=1))
    pattern = Node("StringReplace", string=r"^(?:.*\n){N}(.*)", find="N", replace=number)
    options = {"case_insensitive": False, "multiline": False, "dotall": False, "group_index": 1}
    line = Node("RegexExtract", string="Draw\nPaint", regex_pattern=pattern, mode="First Group", **options)
    start = Node("StringReplace", string="LINE:", find="LINE", replace=line)
    joined = Node("StringConcatenate", string_a=start, string_b=Node("PrimitiveString", value="bag"), delimiter=" ")
    return ksampler(LOADER, CLIP, positive=text(CLIP, joined)), VAE


def segmented():
    sam, vae = Node("CheckpointLoaderSimple", ckpt_name="sam3.safetensors"), vae_file("ae")
    options = {"threshold": 0.5, "refine_iterations": 0, "individual_masks": False}
    mask = Node("SAM3_Detect", model=sam, image=PICTURE, conditioning=text(sam[1], "strap"), **options)
    sides = {"positive": text(CLIP, "bag"), "negative": text(CLIP, "")}
    filled = Node("InpaintModelConditioning", **sides, vae=vae, pixels=PICTURE, mask=mask, noise_mask=False)
    inputs = {"positive": filled, "negative": filled[1], "latent_image": filled[2], "cfg": 1.0, "steps": 12}
    return ksampler(model_file("flux1-fill"), CLIP, **inputs), vae


def with_a_model_for_the_negative():
    sides = {"positive": text(CLIP, "bag"), "negative": text(CLIP, "")}
    guider = Node("DualModelGuider", model=LOADER, model_negative=model_file("sd3_other"), cfg=3.0, **sides)
    return Node(
        "SamplerCustomAdvanced", noise=Node("RandomNoise", noise_seed=0), guider=guider,
        sampler=Node("KSamplerSelect", sampler_name="euler"),
        sigmas=Node("BasicScheduler", model=LOADER, scheduler="simple", steps=3, denoise=1.0),
        latent_image=Node("EmptyLatentImage", width=64, height=64, batch_size=1),
    ), VAE  # fmt: skip


def with_blocks_that_share_a_cache():
    model, vae = model_file("seedvr2"), vae_file("seedvr2_vae")
    latent = Node("VAEEncode", pixels=PICTURE, vae=vae)
    sides = Node("SeedVR2Conditioning", model=model, vae_conditioning=latent)
    return ksampler(model, CLIP, positive=sides, negative=sides[1], latent_image=latent, cfg=1.0, steps=12), vae


def with_blocks_called_by_other_names():
    vae, sides = vae_file("wan_vae"), {"positive": text(CLIP, "bag"), "negative": text(CLIP, "")}
    sizes = {"width": 96, "height": 64, "length": 5, "batch_size": 1, "video_frame_offset": 0}
    strengths = {"pose_strength": 1.0, "pose_start_percent": 0.0, "pose_end_percent": 1.0}
    strengths["reference_image_strength"] = 1.0
    made = Node(
        "WanAnimate2ToVideo", vae=vae, **sides, **sizes, **strengths, reference_image=PICTURE, pose_video=PICTURE
    )
    return ksampler(model_file("wan_animate_2"), CLIP, positive=made, negative=made[1], latent_image=made[2]), vae


def with_a_controlnet_that_borrows_layers():
    vae, control = vae_file("qwen_vae"), Node("ControlNetLoader", control_net_name="Fun.safetensors")
    inputs = {"positive": text(CLIP, "bag"), "negative": text(CLIP, ""), "image": PICTURE, "vae": vae}
    made = Node(
        "ControlNetApplyAdvanced", control_net=control, **inputs, strength=3.0, start_percent=0.0, end_percent=1.0
    )
    return ksampler(model_file("qwen_image"), CLIP, positive=made, negative=made[1]), vae


def with_a_patch_that_caches_the_reference():
    vae, model = vae_file("flux2_vae"), Node("FluxKVCache", model=model_file("flux-2-klein"))
    seen = Node("ReferenceLatent", conditioning=text(CLIP, "bag"), latent=Node("VAEEncode", pixels=PICTURE, vae=vae))
    return ksampler(model, CLIP, positive=seen, cfg=1.0, steps=12), vae


NEWER = (
    picked_from_a_list, segmented, with_a_model_for_the_negative, with_blocks_that_share_a_cache,
    with_blocks_called_by_other_names, with_a_controlnet_that_borrows_layers, with_a_patch_that_caches_the_reference,
)  # fmt: skip


@pytest.mark.parametrize("build", [unseeded, *(pytest.param(each, marks=needs_new_nodes) for each in NEWER)])
def test_it_passes_both_checks_is_read_right_and_trains(build, outcome, monkeypatch):
    monkeypatch.setitem(stock.NODE_CLASS_MAPPINGS, "Shaken", Shaken)
    assert outcome(*build()) == ("trains", "")
