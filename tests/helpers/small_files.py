"""Model files that ComfyUI's own detection takes, at the least size that it allows.

It fixes the width of AuraFlow, Chroma, Lumina2, Z-Image, Qwen-Image and Anima, whose one block is then too large.
"""

import comfy.sd
import comfy.supported_models
import tiny
from fewstep.host.builtin.demo import StandInClip
from safetensors.torch import save_file

import nodes as stock

T5_WIDTH = 4096
SDXL = {
    "model_channels": 320, "context_dim": 2048, "adm_in_channels": 2816, "channel_mult": [1, 1, 1],
    "num_res_blocks": [2] * 3, "transformer_depth": [0, 0, 2, 2, 10, 10], "transformer_depth_middle": 1,
    "transformer_depth_output": [0] * 9, "num_heads": -1, "num_head_channels": 64,
}  # fmt: skip
PIXART = {"hidden_size": 1152, "num_heads": 16, "depth": 1, "caption_channels": T5_WIDTH}
SD3 = {
    "num_blocks": 1, "adm_in_channels": 2048,
    "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": T5_WIDTH, "out_features": 64}},
}  # fmt: skip
WAN = {"dim": 128, "num_heads": 1, "text_dim": T5_WIDTH}
FLUX = {"hidden_size": 128, "num_heads": 1, "mlp_ratio": 4.0, "axes_dim": [16, 56, 56]}
FLUX2 = FLUX | {"mlp_ratio": 3.0, "axes_dim": [32] * 4}
# The changes to tiny's model, and the widths of the prompt's embedding and of its pooled one.
SMALL = {
    **dict.fromkeys(("sdxl", "sdxl_v"), (SDXL, 2048, 1280)),
    **dict.fromkeys(("pixart_alpha", "pixart_sigma"), (PIXART, T5_WIDTH)),
    **dict.fromkeys(("sd3", "sd35"), (SD3, T5_WIDTH, 2048)),
    **dict.fromkeys(("wan", "wan22"), (WAN, T5_WIDTH)),
    **dict.fromkeys(("flux", "schnell"), (FLUX,)),
    **dict.fromkeys(("flux2", "klein"), (FLUX2,)),
}
NEED_NEW_COMFYUI = ("flux", "schnell", "flux2", "klein")
HEADS_ARE_DETECTED = hasattr(comfy.supported_models, "Anima")


def write(name, path):
    """Returns the model that it wrote."""
    patcher = tiny.build(name, **SMALL[name][0])
    weights = patcher.model.diffusion_model.state_dict()
    marks = {mark: next(iter(weights.values())).new_zeros(0) for mark in ("v_pred", "ztsnr") if name == "sdxl_v"}
    save_file({f"model.diffusion_model.{key}": value.half() for key, value in weights.items()} | marks, path)
    return patcher


class Clip(tiny.Clip, StandInClip):
    """Load LoRA also takes it."""

    def __init__(self, *widths):
        tiny.Clip.__init__(self, *widths)
        StandInClip.__init__(self)


def stand_in_encoders(name, models, monkeypatch, widths=()):
    """Makes ComfyUI's loaders give tiny ones, since real ones are gigabytes. Returns the keys that name them."""
    monkeypatch.setattr(comfy.sd, "load_clip", lambda *_, **__: Clip(*widths))
    monkeypatch.setattr(stock.VAELoader, "load_vae", lambda *_, **__: (tiny.Vae(name),))
    files = [tiny.write_stand_in(name, models / kind).name for kind in ("text_encoders", "vae")]
    return dict(zip(("text_encoder", "vae"), files, strict=True))
