"""ComfyUI's real architectures at toy size with random weights, by the names of the files that templates load."""

import re
import sys
import zlib
from contextlib import nullcontext
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.supported_models
import torch
from pack import ROOT

sys.path.append(str(ROOT / "tests/helpers"))

import tiny
from tiny import CHROMA, FLUX, FLUX2, LUMINA, QWEN, SD3, SDXL, TEXT, UNET, WAN, Z_IMAGE

Settings = dict[str, Any]
# As wide as a picture's embedding, which can take the place of the text's.
XL_POOLED = 1280
LTXV: Settings = {
    "cross_attention_dim": 48, "attention_head_dim": 24, "num_attention_heads": 2, "caption_channels": TEXT,
    "num_layers": 2,
}  # fmt: skip
LTX2: Settings = LTXV | {
    "audio_cross_attention_dim": 32, "audio_attention_head_dim": 16, "audio_num_attention_heads": 2,
    "caption_channels": TEXT // 2, "connector_attention_head_dim": 8, "connector_num_attention_heads": 2,
    "connector_num_layers": 1, "causal_temporal_positioning": True, "use_middle_indices_grid": True,
    "rope_type": "split", "av_ca_timestep_scale_multiplier": 1000.0,
}  # fmt: skip
LTX23 = LTX2 | {"cross_attention_adaln": True, "apply_gated_attention": True}
MINIMAX: Settings = {
    "hidden_size": 48, "num_layers": 2, "token_refiner_num_layers": 1, "num_attention_heads": 2,
    "attention_head_dim": 16, "ffn_hidden_size": 64, "text_dim": TEXT, "time_embed_hidden_size": 32,
    "time_embed_dim": 24, "rope_inv_freq_len": 2,
}  # fmt: skip
KREA2: Settings = {
    "features": 32, "txtdim": TEXT // 2, "txtlayers": 2, "heads": 2, "kvheads": 1, "multiplier": 2, "layers": 2,
    "txtheads": 2, "txtkvheads": 2,
}  # fmt: skip
HUNYUAN: Settings = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": TEXT, "context_in_dim": TEXT, "hidden_size": 32,
    "mlp_ratio": 2.0, "num_heads": 2, "depth": 2, "depth_single_blocks": 1, "axes_dim": [4, 6, 6], "theta": 256,
    "patch_size": [1, 2, 2], "qkv_bias": True, "guidance_embed": True, "byt5": False, "meanflow": False,
    "use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False,
}  # fmt: skip
HUNYUAN15 = HUNYUAN | {
    "in_channels": 65, "out_channels": 32, "vec_in_dim": None, "depth_single_blocks": 0, "patch_size": [1, 1, 1],
    "guidance_embed": False, "use_cond_type_embedding": True, "vision_in_dim": 1152, "meanflow_sum": True,
}  # fmt: skip
HIDREAM: Settings = {
    "patch_size": 2, "in_channels": 16, "num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16,
    "num_attention_heads": 2, "caption_channels": [TEXT, TEXT], "text_emb_dim": TEXT, "axes_dims_rope": [8, 4, 4],
    "llama_layers": [0, 1],
}  # fmt: skip
HIDREAM_O1: Settings = {
    "text_config_overrides": {
        "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
    "vision_config_overrides": {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2},
}  # fmt: skip
OMNIGEN: Settings = {
    "hidden_size": 48, "num_layers": 2, "num_refiner_layers": 1, "num_attention_heads": 2, "num_kv_heads": 1,
    "multiple_of": 16, "axes_dim_rope": (8, 8, 8), "timestep_scale": 1000.0,
}  # fmt: skip
KANDINSKY: Settings = {
    "in_text_dim": TEXT, "in_text_dim2": TEXT, "time_dim": 32, "model_dim": 32, "ff_dim": 32, "num_text_blocks": 1,
    "num_visual_blocks": 2, "axes_dims": (4, 6, 6),
}  # fmt: skip
ERNIE: Settings = {
    "hidden_size": 48, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 64, "text_in_dim": TEXT,
    "rope_axes_dim": (8, 8, 8),
}  # fmt: skip
IDEOGRAM: Settings = {
    "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "intermediate_size": 32, "adaln_dim": 16,
    "llm_features_dim": TEXT, "mrope_section": (4, 2, 2),
}  # fmt: skip
PIXEL_DIT: Settings = {
    "num_groups": 2, "hidden_size": 32, "pixel_hidden_size": 4, "pixel_attn_hidden_size": 32, "pixel_num_groups": 2,
    "patch_depth": 2, "pixel_depth": 1, "txt_embed_dim": TEXT,
}  # fmt: skip
RADIANCE = CHROMA | {
    "in_channels": 3, "out_channels": 3, "patch_size": 16, "nerf_hidden_size": 8, "nerf_mlp_ratio": 2, "nerf_depth": 1,
    "nerf_max_freqs": 2, "nerf_tile_size": 512, "nerf_final_head_type": "conv", "nerf_embedder_dtype": torch.float32,
    "use_x0": True, "use_sequential_txt_ids": False,
}  # fmt: skip
SEEDVR: Settings = {
    "norm_eps": 1e-5, "num_layers": 2, "mlp_type": "swiglu", "vid_dim": 32, "heads": 2, "head_dim": 24, "mm_layers": 1,
    "rope_dim": 24, "vid_out_norm": True,
}  # fmt: skip
SMALL_HEADS: Settings = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
JOY: Settings = {"hidden_size": 32, "num_attention_heads": 2, "text_dim": TEXT, "num_layers": 2}
UNGUIDED = FLUX | {"guidance_embed": False}
WAN_I2V = WAN | {"model_type": "i2v", "in_dim": 36}
WAN_5B = WAN | {"in_dim": 48, "out_dim": 48}

# The first pattern that a file's name holds gives its class in comfy.supported_models, and its settings.
ARCHITECTURES: dict[str, tuple[str, Settings]] = {
    "minimax_h3.*pruned": ("MiniMaxH3", MINIMAX | {"adaln_curve_grid": 9, "time_embed_dim": 8}),
    "minimax_h3": ("MiniMaxH3", MINIMAX),
    "ltx-video": ("LTXV", LTXV),
    "ltx-2-": ("LTXAV", LTX2),
    "ltx-2": ("LTXAV", LTX23),
    "krea2": ("Krea2", KREA2),
    "z_image": ("ZImage", Z_IMAGE),
    "qwen_image_2[._]1": ("QwenImage21", {}),
    "qwen_image_layered": ("QwenImage", QWEN | {"use_additional_t_cond": True}),
    "qwen_image_edit_2511|firered": ("QwenImage", QWEN | {"default_ref_method": "index_timestep_zero"}),
    "qwen_image": ("QwenImage", QWEN),
    "flux-2-klein": ("Flux2", FLUX2 | {"guidance_embed": False}),
    "flux2": ("Flux2", FLUX2),
    "flux.?1-fill": ("FluxInpaint", FLUX | {"in_channels": 96}),
    "flux1-canny": ("Flux", FLUX | {"in_channels": 32}),
    "flux1-schnell": ("FluxSchnell", UNGUIDED),
    "^flux1": ("Flux", FLUX),
    "ovis": ("FluxSchnell", UNGUIDED | {"vec_in_dim": None, "yak_mlp": True, "txt_norm": True}),
    "longcat": ("LongCatImage", UNGUIDED | {"vec_in_dim": None, "txt_ids_dims": [1, 2]}),
    "chroma-radiance": ("ChromaRadiance", RADIANCE),
    "chroma": ("Chroma", CHROMA),
    "^anima": ("Anima", tiny.ANIMA),
    "sd_xl_refiner": ("SDXLRefiner", SDXL | {"adm_in_channels": XL_POOLED + 5 * 256}),
    "sd_xl": ("SDXL", SDXL | {"adm_in_channels": XL_POOLED + 6 * 256}),
    "v1-5|dreamshaper": ("SD15", UNET),
    "sd3": ("SD3", SD3 | {"qk_norm": "rms"}),
    "lotus": ("LotusD", UNET | {"context_dim": 1024, "num_classes": "sequential", "adm_in_channels": 4}),
    "netayume": ("Lumina2", LUMINA),
    "newbie": ("Lumina2", LUMINA | {"clip_text_dim": TEXT}),
    "hunyuanvideo1.5|capybara": ("HunyuanVideo15", HUNYUAN15),
    "hunyuan_video": ("HunyuanVideo", HUNYUAN),
    "hidream_o1": ("HiDreamO1", HIDREAM_O1),
    "hidream": ("HiDream", HIDREAM),
    "omnigen2": ("Omnigen2", OMNIGEN | {"text_feat_dim": TEXT}),
    "boogu": ("Boogu", OMNIGEN | {"instruction_feat_dim": TEXT, "num_double_stream_layers": 1}),
    "kandinsky5lite_t2i": ("Kandinsky5Image", KANDINSKY | {"visual_embed_dim": 64}),
    "kandinsky5": ("Kandinsky5", KANDINSKY),
    "mage_flow": ("MageFlow", SMALL_HEADS | {"joint_attention_dim": TEXT, "axes_dims_rope": (4, 6, 6)}),
    "^lens": ("Lens", SMALL_HEADS | {"enc_hidden_dim": TEXT // 4, "axes_dims_rope": (4, 6, 6)}),
    "joyai": ("JoyImage", JOY | {"rope_dim_list": [4, 6, 6]}),
    "ernie": ("ErnieImage", ERNIE),
    "ideogram4": ("Ideogram4", IDEOGRAM),
    "pixeldit": ("PixelDiTT2I", PIXEL_DIT),
    "^pid_": ("PiD", PIXEL_DIT | {"lq_hidden_dim": 32, "lq_num_res_blocks": 1}),
    "seedvr2": ("SeedVR2", SEEDVR),
    "fun_control_5b": ("WAN22_T2V", WAN_5B | {"in_dim": 148, "in_dim_ref_conv": 48}),
    "fun_inpaint_5b": ("WAN22_T2V", WAN_5B | {"in_dim": 100}),
    "ti2v_5b": ("WAN22_T2V", WAN_5B),
    "wan2.2_fun_control": ("WAN21_T2V", WAN | {"in_dim": 52, "in_dim_ref_conv": 16}),
    "wan2.2_fun_camera": ("WAN22_Camera", WAN | {"model_type": "camera_2.2", "in_dim": 36}),
    "wan2.2_(i2v|fun_inpaint)": ("WAN21_T2V", WAN | {"in_dim": 36}),
    "wan2.2_s2v": ("WAN22_S2V", WAN | {"model_type": "s2v", "audio_inject_layers": [0]}),
    "wan2.1_fun_control": ("WAN21_FunControl2V", WAN_I2V | {"in_dim": 48}),
    "wan2.1_fun_camera": ("WAN21_Camera", WAN | {"model_type": "camera", "in_dim": 32}),
    "wan2.1_vace": ("WAN21_Vace", WAN | {"model_type": "vace", "vace_layers": 1, "vace_in_dim": 96}),
    "scail_2": ("WAN21_SCAIL2", WAN | {"model_type": "scail2"}),
    "wan_animate_2": ("WAN_Animate2", WAN | {"model_type": "animate2"}),
    "humo": ("WAN21_HuMo", WAN | {"model_type": "humo", "in_dim": 36}),
    "causal_forcing": ("WAN21_CausalAR_T2V", WAN),
    "dancer": ("WAN22_WanDancer", WAN | {"model_type": "wandancer", "in_dim": 36, "audio_inject_layers": [0]}),
    # InfiniteTalk's patch for it has 40 heads at any width.
    "wan2_1-i2v-14b": ("WAN21_I2V", WAN_I2V | {"dim": 80}),
    "flf2v": ("WAN21_I2V", WAN_I2V | {"flf_pos_embed_token_number": 514}),
    "wan.*(i2v|move|fun_inp)|chrono_edit": ("WAN21_I2V", WAN_I2V),
    "wan.*(t2v|bernini)": ("WAN21_T2V", WAN),
}


class NotShrunkError(Exception):
    """The census has no small form of a file's network."""


def architecture(file_name: str) -> tuple[Any, Settings]:
    kind, settings = next((row for name, row in ARCHITECTURES.items() if re.search(name, file_name.lower())), ("", {}))
    if not hasattr(comfy.supported_models, kind):
        raise NotShrunkError(file_name)
    return getattr(comfy.supported_models, kind), settings


def build(file_name: str) -> Any:
    """Each name has weights of its own."""
    kind, settings = architecture(file_name)
    config = kind(kind.unet_config | {"hidden_size": 32} | settings)
    config.unet_config = {name: value for name, value in kind.unet_config.items() if name == "image_model"} | settings
    config.set_inference_dtype(torch.float32, None)
    with tiny.small_text_adapter() if kind.__name__ == "Anima" else nullcontext():
        model = config.get_model({})
    tiny.randomise(model.diffusion_model, zlib.crc32(file_name.encode()))
    return patcher_of(model)


def patcher_of(module: Any) -> Any:
    return comfy.model_patcher.ModelPatcher(module, comfy.model_management.get_torch_device(), torch.device("cpu"))
