"""ComfyUI's real architectures at toy size with random weights, and stand-ins for their text encoders and VAEs."""

import dataclasses
import zlib
from contextlib import nullcontext
from functools import partial
from unittest import mock

import comfy.cldm.cldm
import comfy.controlnet
import comfy.ldm.chroma.model
import comfy.ldm.flux.model
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.supported_models
import comfy.t2i_adapter.adapter
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn import functional

TEXT = 32
UNET = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 32, "channel_mult": [1, 2],
    "num_res_blocks": [1, 1], "transformer_depth": [1, 1], "transformer_depth_output": [1, 1, 1, 1],
    "transformer_depth_middle": 1, "context_dim": TEXT, "use_spatial_transformer": True, "legacy": False,
    "use_linear_in_transformer": False, "adm_in_channels": None, "num_heads": 2, "num_head_channels": -1,
}  # fmt: skip
SDXL = UNET | {
    "transformer_depth": [0, 2], "transformer_depth_output": [0, 0, 2, 2], "transformer_depth_middle": 2,
    "use_linear_in_transformer": True, "num_classes": "sequential", "adm_in_channels": TEXT + 6 * 256,
}  # fmt: skip
PIXART = {
    "hidden_size": 48,
    "depth": 2,
    "num_heads": 2,
    "caption_channels": TEXT,
    "input_size": 64,
    "pe_interpolation": 1,
}
SD3 = {
    "in_channels": 16, "patch_size": 2, "depth": 1, "num_blocks": 2, "input_size": None, "adm_in_channels": TEXT,
    "pos_embed_max_size": 16, "num_patches": 256,
    "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": TEXT, "out_features": 64}},
}  # fmt: skip
FLUX = {
    "image_model": "flux", "in_channels": 16, "out_channels": 16, "vec_in_dim": TEXT, "context_in_dim": TEXT,
    "hidden_size": 32, "mlp_ratio": 2.0, "num_heads": 2, "depth": 2, "depth_single_blocks": 2, "axes_dim": [4, 6, 6],
    "theta": 10_000, "patch_size": 2, "qkv_bias": True, "guidance_embed": True,
}  # fmt: skip
if "txt_ids_dims" in {field.name for field in dataclasses.fields(comfy.ldm.flux.model.FluxParams)}:
    FLUX["txt_ids_dims"] = []
FLUX2 = FLUX | {
    "image_model": "flux2", "in_channels": 128, "out_channels": 128, "patch_size": 1, "vec_in_dim": None,
    "axes_dim": [4, 4, 4, 4], "qkv_bias": False, "global_modulation": True, "mlp_silu_act": True, "ops_bias": False,
    "default_ref_method": "index", "ref_index_scale": 10.0,
}  # fmt: skip
CHROMA = FLUX | {"in_channels": 64, "out_channels": 64, "in_dim": 64, "out_dim": 32, "hidden_dim": 32, "n_layers": 1}
CHROMA = {field.name: CHROMA[field.name] for field in dataclasses.fields(comfy.ldm.chroma.model.ChromaParams)}
ANIMA = {
    "max_img_h": 32, "max_img_w": 32, "max_frames": 4, "in_channels": 16, "out_channels": 16, "patch_spatial": 2,
    "patch_temporal": 1, "model_channels": 48, "num_blocks": 2, "num_heads": 2, "crossattn_emb_channels": TEXT,
    "pos_emb_cls": "rope3d", "use_adaln_lora": True, "adaln_lora_dim": 8,
}  # fmt: skip
WAN = {"dim": 48, "ffn_dim": 64, "text_dim": TEXT, "num_heads": 2, "num_layers": 2}
LUMINA = {
    "in_channels": 16, "dim": 48, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2,
    "multiple_of": 16, "qk_norm": True, "cap_feat_dim": TEXT, "axes_dims": [8, 8, 8], "axes_lens": [300, 512, 512],
}  # fmt: skip
Z_IMAGE = LUMINA | {
    "dim": 256, "axes_dims": [32, 48, 48], "ffn_dim_multiplier": 0.5, "z_image_modulation": True, "time_scale": 1000.0,
    "pad_tokens_multiple": 32,
}  # fmt: skip
AURA = {"dim": 32, "global_conddim": 32, "n_layers": 3, "n_double_layers": 1, "n_heads": 2, "cond_seq_dim": TEXT}
QWEN = {
    "num_layers": 3, "attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": TEXT,
    "axes_dims_rope": (4, 6, 6),
}  # fmt: skip
FAMILY_MODELS = {
    "sd15": ("SD15", UNET),
    "sdxl": ("SDXL", SDXL),
    "sdxl_v": ("SDXL", SDXL),
    "pixart_alpha": ("PixArtAlpha", PIXART | {"micro_condition": True}),
    "pixart_sigma": ("PixArtSigma", PIXART | {"micro_condition": False}),
    "sd3": ("SD3", SD3),
    "sd35": ("SD3", SD3 | {"qk_norm": "rms", "x_block_self_attn_layers": [0]}),
    "auraflow": ("AuraFlow", AURA),
    "flux": ("Flux", FLUX),
    "schnell": ("FluxSchnell", FLUX | {"guidance_embed": False}),
    "lumina2": ("Lumina2", LUMINA),
    "z_image": ("ZImage", Z_IMAGE),
    "qwen": ("QwenImage", QWEN),
    "wan": ("WAN21_T2V", WAN),
    "wan22": ("WAN22_T2V", WAN | {"in_dim": 48, "out_dim": 48}),
    "flux2": ("Flux2", FLUX2),
    "klein": ("Flux2", FLUX2 | {"guidance_embed": False}),
    "chroma": ("Chroma", CHROMA),
    "anima": ("Anima", ANIMA),
}
MODELS = FAMILY_MODELS | {
    "inpaint": ("SD15", UNET | {"in_channels": 9}),
    "pix2pix": ("SD15_instructpix2pix", UNET | {"in_channels": 8}),
    "x4": ("SD_X4Upscaler", UNET | {"in_channels": 7, "num_classes": 1000}),
    "qwen_edit_2509": ("QwenImage", QWEN),
    "wan_i2v": ("WAN21_T2V", WAN | {"in_dim": 36}),
    "sd20": ("SD20", UNET),
}


def side(name):
    """In pixels. ComfyUI's PixArt divides by zero on latents of 32x32 or less."""
    return 272 if name.startswith("pixart") else 64


@torch.no_grad()
def randomise(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.state_dict().items():
        if weight.is_floating_point() and weight.ndim:
            noise = torch.randn(weight.shape, generator=generator)
            is_gain = weight.ndim == 1 and not name.endswith("bias")
            weight.copy_(noise * weight[0].numel() ** -0.5 * 0.7 if weight.ndim > 1 else is_gain + 0.1 * noise)
    return module


def small_text_adapter():
    """Anima's config has no say in the size of this part."""
    from comfy.ldm.anima import model

    return mock.patch.object(model, "LLMAdapter", partial(model.LLMAdapter, TEXT, TEXT, TEXT, 1, 2))


def build(name, dtype=torch.float32, seed=0, **changes):
    class_name, settings = MODELS[name]
    config = getattr(comfy.supported_models, class_name)({"hidden_size": 32})
    config.unet_config = settings | changes
    config.set_inference_dtype(dtype, torch.float32 if dtype.itemsize == 1 else None)
    patcher = patcher_for(name, config)
    randomise(patcher.model.diffusion_model, seed)
    return patcher


def patcher_for(name, config):
    with small_text_adapter() if name == "anima" else nullcontext():
        model = config.get_model({"v_pred": 0, "ztsnr": 0} if name == "sdxl_v" else {})
    return comfy.model_patcher.ModelPatcher(model, comfy.model_management.get_torch_device(), torch.device("cpu"))


class Clip:
    """Each prompt gives its own embedding, with a token per word, so lengths differ as they do for real encoders."""

    def __init__(self, width=TEXT, pooled_width=TEXT):
        self.width, self.pooled_width = width, pooled_width

    def tokenize(self, text, return_word_ids=False, images=(), llama_template=None):
        words = ["<", *(f"{image.mean():.3f}" for image in images), *text.split("<Prompt Start>")[-1].split(), ">"]
        return {"l": [[(word, 1.0, place) for place, word in enumerate(words)]]}

    def clone(self):
        return self

    def encode_from_tokens(self, tokens, return_pooled=True):
        generator = torch.Generator().manual_seed(zlib.crc32(repr(tokens).encode()))
        embedding = torch.randn(1, len(tokens["l"][0]), self.width, generator=generator)
        return embedding, embedding[:, 0, : self.pooled_width]

    def encode_from_tokens_scheduled(self, tokens):
        embedding, pooled = self.encode_from_tokens(tokens)
        # Anima reads these two, and the others pass them over.
        second = {"t5xxl_ids": torch.arange(embedding.shape[1]), "t5xxl_weights": torch.ones(embedding.shape[1])}
        return [[embedding, {"pooled_output": pooled, **second}]]


class Vae:
    def __init__(self, name):
        self.format = getattr(comfy.supported_models, MODELS[name][0]).latent_format
        self.downscale_ratio = {"x4": 4, "flux2": 16, "klein": 16, "wan22": 16}.get(name, 8)
        self.is_video = name.startswith("wan")

    def spacial_compression_encode(self):
        return self.downscale_ratio

    def temporal_compression_decode(self):
        return 4 if self.is_video else None

    def encode(self, pixels):
        small = functional.avg_pool2d(pixels[..., :3].movedim(-1, 1), self.downscale_ratio) * 2 - 1
        latent = small.repeat(1, 43, 1, 1)[:, : self.format.latent_channels]
        return latent[:, :, None] if self.format.latent_dimensions == 3 else latent

    def decode(self, latent):
        large = latent[:, :3].repeat_interleave(self.downscale_ratio, -1).repeat_interleave(self.downscale_ratio, -2)
        return (large / large.std()).sigmoid().movedim(1, -1)


def write_stand_in(name, folder):
    """A file for which `load_checkpoint` gives this model: ComfyUI's detection fixes most widths at full size."""
    save_file({"model.diffusion_model.none": torch.zeros(1)}, path := folder / f"{name}.safetensors", {"tiny": name})
    return path


def load_checkpoint(usual, path, *args, **kwargs):
    with safe_open(path, "pt") as file:
        name = (file.metadata() or {}).get("tiny")
    if not name:
        return usual(path, *args, **kwargs)
    dtypes = list(getattr(comfy.supported_models, MODELS[name][0]).supported_inference_dtypes)
    return build(name, comfy.model_management.unet_dtype(supported_dtypes=dtypes)), Clip(), Vae(name), None


def control_net(unet=UNET):
    settings = {key: value for key, value in unet.items() if key != "out_channels"}
    model = comfy.cldm.cldm.ControlNet(**settings, hint_channels=3, operations=comfy.ops.disable_weight_init)
    return comfy.controlnet.ControlNet(randomise(model), load_device=comfy.model_management.get_torch_device())


def t2i_adapter():
    model = comfy.t2i_adapter.adapter.Adapter(
        channels=[32], nums_rb=1, cin=192, ksize=1, sk=True, use_conv=False, xl=False
    )
    return comfy.controlnet.T2IAdapter(randomise(model), 3, 8, "nearest-exact")


def style_lora(patcher, seed=1):
    """A LoRA on every Linear layer, under kohya's names."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, layer in patcher.model.diffusion_model.named_modules():
        if hasattr(layer, "in_features"):
            key = "lora_unet_" + name.replace(".", "_")
            tensors[f"{key}.lora_down.weight"] = 0.1 * torch.randn(2, layer.in_features, generator=generator)
            tensors[f"{key}.lora_up.weight"] = 0.1 * torch.randn(layer.out_features, 2, generator=generator)
    return tensors


def write_sd15_checkpoint(path):
    """A file that the stock loader opens: the smallest UNet that it takes for SD1.5, a whole CLIP-L and a whole VAE."""
    from comfy.ldm.models.autoencoder import AutoencoderKL
    from comfy.sd1_clip import SDClipModel

    unet = build(
        "sd15", model_channels=320, context_dim=768, num_heads=8, channel_mult=[1], num_res_blocks=[1],
        transformer_depth=[1], transformer_depth_output=[1, 1],
    )  # fmt: skip
    vae = {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128}
    vae |= {"ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [], "dropout": 0.0}
    parts = {
        "model.diffusion_model.": unet.model.diffusion_model,
        "cond_stage_model.transformer.": randomise(SDClipModel(dtype=torch.float16).transformer),
        "first_stage_model.": randomise(AutoencoderKL(ddconfig=vae, embed_dim=4)),
    }
    save_file(
        {prefix + key: value.half() for prefix, part in parts.items() for key, value in part.state_dict().items()}, path
    )
    return path
