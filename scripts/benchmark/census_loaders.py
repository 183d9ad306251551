"""What stands in for the files that a graph loads. The loader nodes, and all the others, run as they are."""

import re
import wave
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import av
import comfy.clip_vision
import comfy.controlnet
import comfy.latent_formats
import comfy.ops
import comfy.sd
import folder_paths
import numpy as np
import torch
from comfy_server import Graph
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from .census_models import QWEN, TEXT, XL_POOLED, NotShrunkError, build, patcher_of, tiny

WIDTH, HEIGHT, FRAMES, SECONDS = 96, 64, 9, 4
MODEL_FILE = re.compile(r"\.(safetensors|sft|pth?|ckpt)$")
# Some nodes scale a picture to a megapixel whatever they are told. Past this side, a VAE here shrinks it further.
LARGEST_SIDE, FURTHER = 400, 8
# By a pattern in a file's name: a VAE's channels, its shrinking of a side, and of time. 0 is for no time axis.
VAES = {
    "minimax": (24, 16, 4),
    "ltx": (128, 32, 8),
    "flux2|small_decoder|mage_flow": (128, 16, 0),
    "wan2.2_vae": (48, 16, 4),
    "hunyuanvideo15": (32, 16, 4),
    "wan|qwen|hunyuan|seedvr2|cogvideo": (16, 8, 4),
    "^ae|flux|sd3|netayume": (16, 8, 0),
    "hidream_o1": (3, 1, 0),
    "": (4, 8, 0),
}
OPERATIONS: dict[str, Any] = {"operations": comfy.ops.manual_cast, "dtype": torch.float32}


def _noise(key: object, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(repr(key).encode())))


class Clip:
    """Each text has its own embedding, and stays beside it as `words`. As a language model it repeats its input."""

    tokenizer = None

    def __init__(self, clip_type: Any = None, pooled: int = TEXT, **_: Any) -> None:
        self.pooled = pooled
        self.gives_mask = getattr(clip_type, "name", "") in ("LTXV", "OMNIGEN2", "BOOGU")

    def clone(self) -> "Clip":
        return self

    def set_tokenizer_option(self, *_: Any) -> None:
        """It has none."""

    clip_layer = set_tokenizer_option

    def tokenize(self, text: str, images: Any = (), **_: Any) -> dict[str, Any]:
        return dict.fromkeys(("l", "g", "t5xxl", "llama"), (text, *(round(float(each.mean()), 3) for each in images)))

    def generate(self, tokens: dict[str, Any], **_: Any) -> str:
        return tokens["l"][0]

    def decode(self, generated: str) -> str:
        return generated

    def encode_from_tokens_scheduled(self, tokens: dict[str, Any], add_dict: Any = None) -> list[Any]:
        words = " ".join(dict.fromkeys(each[0] for each in tokens.values()))
        count = 4 + len(words) % 3
        embedding, ids = _noise(tokens, 1, count, TEXT), (_noise(tokens, count).abs() * 100).long()
        extras = {
            "words": words,
            "pooled_output": _noise(tokens, 1, self.pooled),
            "t5xxl_ids": ids,
            "text_input_ids": ids[None],
        }
        extras |= {"t5xxl_weights": torch.ones(count), "conditioning_llama3": _noise(tokens, 1, 2, count, TEXT)}
        extras |= {"attention_mask": torch.ones(1, count, dtype=torch.long)} if self.gives_mask else {}
        return [[embedding, extras | (add_dict or {})]]


class Vae:
    """Averages and repeats, to the shapes of the real one."""

    def __init__(self, name: str) -> None:
        self.latent_channels, side, time = next(row for key, row in VAES.items() if re.search(key, name.lower()))
        self.side, self.time, self.is_minimax = side, time, "minimax" in name
        self.downscale_ratio, self.downscale_index_formula = side, (time, side, side)
        self.latent_dim, self.output_channels = 3 if time else 2, 4 if "layered" in name else 3
        statistics = SimpleNamespace(normalize=torch.clone, un_normalize=torch.clone)
        self.first_stage_model, self.patcher = SimpleNamespace(per_channel_statistics=statistics), SimpleNamespace()

    def throw_exception_if_invalid(self) -> None:
        """It is valid."""

    def spacial_compression_encode(self) -> int:
        return self.side

    spacial_compression_decode = spacial_compression_encode

    def temporal_compression_decode(self) -> int | None:
        return self.time or None

    def encode(self, pixels: Tensor, **_: Any) -> Tensor:
        pixels = pixels.flatten(0, -4)[..., :3].movedim(-1, 1)
        small = functional.avg_pool2d(pixels, self.side * (FURTHER if max(pixels.shape[2:]) > LARGEST_SIDE else 1))
        latent = (4 * small - 2).repeat(1, 43, 1, 1)[:, : self.latent_channels]
        if self.is_minimax and len(latent) > 1:
            return latent[: (len(latent) - 5) // 17 * 5 + 2].movedim(0, 1)[None]
        return latent[:: self.time].movedim(0, 1)[None] if self.time else latent

    def decode(self, latent: Tensor, **_: Any) -> Tensor:
        large = latent[:, : self.output_channels].repeat_interleave(self.side, -1).repeat_interleave(self.side, -2)
        if latent.ndim == 5:
            large = large.repeat_interleave(self.time, 2)[:, :, self.time - 1 :]
        return large.sigmoid().movedim(1, -1)

    encode_tiled, decode_tiled = encode, decode


class AudioVae:
    audio_sample_rate = output_sample_rate = 32000
    latent_frequency_bins = 16

    def __init__(self, name: str) -> None:
        self.is_minimax, self.first_stage_model, self.patcher = "minimax" in name, self, SimpleNamespace()
        self.latent_channels = 32 if self.is_minimax else 8

    def throw_exception_if_invalid(self) -> None:
        """It is valid."""

    def num_of_latents_from_frames(self, frames: int, rate: float) -> int:
        return round(25 * frames / rate)

    def encode(self, samples: Tensor) -> Tensor:
        count = max(1, samples.shape[1] // 1280)
        return _noise(count, *((1, 32, 2, count) if self.is_minimax else (1, 8, count, 16)))

    def decode(self, latent: Tensor) -> Tensor:
        return latent.flatten()[:100].tanh().repeat(160).view(1, -1, 2)


class Vision:
    def __init__(self, path: str) -> None:
        self.tokens, self.width = (729, 1152) if "sigclip" in path else (257, 1280)

    def encode_image(self, image: Tensor, crop: bool = True) -> Any:
        seen = comfy.clip_vision.Output()
        states = _noise(round(float(image.mean()), 3), 1, self.tokens, self.width)
        seen.last_hidden_state = seen.penultimate_hidden_states = seen.mm_projected = states
        seen.image_embeds, seen.all_hidden_states = states[:, 0], states[:, None].expand(-1, 27, -1, -1)
        return seen


class Hearing:
    def __init__(self, name: str) -> None:
        self.layers, self.width = (33, 1280) if "whisper" in name else (13, 768) if "base" in name else (25, 1024)

    def encode_audio(self, samples: Tensor, rate: int) -> dict[str, Any]:
        layers = list(_noise(rate, self.layers, 1, 50 * samples.shape[-1] // rate, self.width))
        return {"encoded_audio": layers[-1], "encoded_audio_all_layers": layers, "audio_samples": samples.shape[-1]}


class Segmenter(nn.Module):
    """Takes SAM 3's calls. Its mask depends on the text, which must not be taken for the prompt."""

    diffusion_model, get_dtype = property(lambda self: self), staticmethod(lambda: torch.float32)

    def forward(self, _frame: Tensor, text_embeddings: Tensor, orig_size: Any, **_: Any) -> dict[str, Tensor]:
        masks = functional.interpolate(text_embeddings[None, :, :4, :8], orig_size)
        return {"boxes": torch.tensor([[[0.0, 0, WIDTH, HEIGHT]]]), "scores": torch.ones(1, 1), "masks": masks}

    def forward_segment(self, _frame: Tensor, mask_inputs: Tensor, **_: Any) -> Tensor:
        return mask_inputs

    def forward_video(self, images: Tensor, text_prompts: Any, **_: Any) -> dict[str, Any]:
        from comfy.ldm.sam3.tracker import pack_masks

        masks = text_prompts[0][0][:, :4].expand(len(images), 1, -1, -1) > 0
        return {"packed_masks": pack_masks(masks), "n_frames": len(images)}


def _vae(usual: Any, sd: Any, **options: Any) -> Any:
    # LTX's audio loader takes its own keys out of a checkpoint, which leaves none here.
    name = next(iter(sd), "ltx audio")
    return usual(sd=sd, **options) if name == "pixel_space_vae" else (AudioVae if "audio" in name else Vae)(name)


def _checkpoint(path: str, *_: Any, **__: Any) -> tuple[Any, ...]:
    name = Path(path).name
    model = patcher_of(Segmenter()) if name.startswith("sam3") else build(name)
    return model, Clip(pooled=XL_POOLED if "sd_xl" in name else TEXT), Vae(name), Vision(path)


def _with_lora(
    usual: Any, model: Any, clip: Any, _lora: Any, strength: float, _clip_strength: float, **more: Any
) -> Any:
    tensors = {key: 0.3 * value for key, value in tiny.style_lora(model).items()}
    return usual(model, None, tensors, strength, 0, **more)[0], clip


def _control_net(path: str, *_: Any) -> Any:
    from comfy.cldm.dit_embedder import ControlNetEmbedder
    from comfy.ldm.qwen_image import controlnet as qwen

    name, options = Path(path).name, {"compression_ratio": 1, "load_device": torch.device("cpu")}
    if "sd3.5" in name:
        sizes: dict[str, Any] = {
            "num_layers": 1,
            "main_model_double": 2,
            "attention_head_dim": 64,
            "num_attention_heads": 1,
        }
        sizes |= {"img_size": None, "patch_size": 2, "in_chans": 16, "adm_in_channels": TEXT, "double_y_emb": False}
        network = tiny.randomise(ControlNetEmbedder(**sizes, device="cpu", **OPERATIONS))
        return comfy.controlnet.ControlNetSD35(network, latent_format=comfy.latent_formats.SD3(), **options)
    options |= {"latent_format": comfy.latent_formats.Wan21(), "extra_conds": []}
    if "InstantX" in name:
        masks = "Inpainting" in name
        network = qwen.QwenImageControlNetModel(extra_condition_channels=4 * masks, **QWEN, **OPERATIONS)
        return comfy.controlnet.ControlNet(tiny.randomise(network), concat_mask=masks, **options)
    if "Fun" in name:
        sizes = {"inner_dim": 32, "num_attention_heads": 2, "attention_head_dim": 16, "num_control_blocks": 1}
        network = qwen.QwenImageFunControlNetModel(**sizes, main_model_double=3, injection_layers=(0,), **OPERATIONS)
        return comfy.controlnet.QwenFunControlNet(tiny.randomise(network), **options)
    raise NotShrunkError(name)


def _model_patch(name: str) -> Any:
    from comfy.ldm.lumina.controlnet import ZImage_Control
    from comfy_extras import nodes_model_patch as patches

    if "Z-Image" in name:
        network = ZImage_Control(256, 2, 2, 16, 0.5, n_control_layers=1, **OPERATIONS)
    elif "diffsynth" in name:
        network = patches.QwenImageBlockWiseControlNet(num_layers=3, dim=32, **OPERATIONS)
    elif "uso" in name:
        network = patches.SigLIPMultiFeatProjModel(style_token_nums=2, hidden_size=TEXT, **OPERATIONS)
    elif "infiniteTalk" in name:
        network = patches.MultiTalkModelPatch(in_dim=80, intermediate_dim=16, out_dim=16, num_layers=2, **OPERATIONS)
    elif "lllite" in name:
        network = _lllite(4 if "inpaint" in name else 3)
    else:
        raise NotShrunkError(name)
    return patcher_of(tiny.randomise(network))


def _lllite(channels: int) -> Any:
    from comfy.ldm.anima.lllite import AnimaLLLite

    shapes = {"conv1": (4, channels), "conv3": (8, 8), "proj": (8, 8)}
    weights = {f"lllite_conditioning1.{name}.weight": torch.empty(shape) for name, shape in shapes.items()}
    for name, shape in (("down", (8, tiny.ANIMA["model_channels"])), ("cond_to_film", (16, 8))):
        weights[f"lllite_dit_blocks_0_self_attn_q_proj.{name}.weight"] = torch.empty(shape)
    return AnimaLLLite(weights, {}, **OPERATIONS)


def _latent_upscaler(model_name: str) -> Any:
    network = nn.Sequential(nn.Upsample(scale_factor=(1, 2, 2)))
    network.get_dtype = lambda: torch.float32  # type: ignore[assignment]
    return patcher_of(network)


def _style_model(style_model_name: str) -> Any:
    return SimpleNamespace(get_cond=lambda seen: seen.last_hidden_state[:, :4, :TEXT])


def _upscaler(model_name: str) -> Any:
    network = nn.Upsample(scale_factor=4)
    network.scale, network.patcher = 4, patcher_of(nn.Identity())  # type: ignore[assignment]
    return network


def _depth(pictures: Tensor, **_: Any) -> dict[str, Tensor]:
    return {"depth": 1 + pictures.mean(1), "mask": pictures[:, 0] > 0}


def _not_shrunk(**inputs: Any) -> Any:
    raise NotShrunkError(next(iter(inputs.values())))


LOADERS: dict[str, Any] = {
    "ModelPatchLoader": _model_patch,
    "LatentUpscaleModelLoader": _latent_upscaler,
    "StyleModelLoader": _style_model,
    "UpscaleModelLoader": _upscaler,
    "AudioEncoderLoader": lambda audio_encoder_name: Hearing(audio_encoder_name),
    "LoadMoGeModel": lambda model_name: SimpleNamespace(infer=_depth),
} | dict.fromkeys(("LoadDA3Model", "OpticalFlowLoader"), _not_shrunk)


def _loader(usual: Any, load: Any) -> type:
    members = {"INPUT_TYPES": usual.INPUT_TYPES, "RETURN_TYPES": usual.RETURN_TYPES, "FUNCTION": "load"}
    return type(usual.__name__, (), members | {"load": lambda _, **inputs: (load(**inputs),)})


@contextmanager
def standing_in(root: Path) -> Iterator[None]:
    """ComfyUI's folders are under `root`, and what `write_files` puts there loads as something tiny."""
    import nodes

    folders = {kind: ([str(root / "loras" if kind == "loras" else root / "models")], set[str]())
               for kind in folder_paths.folder_names_and_paths if kind != "custom_nodes"}  # fmt: skip
    known = nodes.NODE_CLASS_MAPPINGS
    loaders = {kind: _loader(known[kind], load) for kind, load in LOADERS.items() if kind in known}
    with ExitStack() as patches:
        patches.enter_context(patch.dict(folder_paths.folder_names_and_paths, folders))
        patches.callback(known.update, {kind: known[kind] for kind in loaders})
        known.update(loaders)
        for owner, name, stand_in in (
            *((folder_paths, f"{kind}_directory", str(root / kind)) for kind in ("input", "output", "temp")),
            (folder_paths, "cached_filename_list_", lambda _: None),
            (comfy.sd, "load_diffusion_model", lambda path, **_: build(Path(path).name)),
            (comfy.sd, "load_checkpoint_guess_config", _checkpoint),
            (comfy.sd, "load_clip", Clip),
            (comfy.sd, "VAE", partial(_vae, comfy.sd.VAE)),
            (comfy.sd, "load_lora_for_models", partial(_with_lora, comfy.sd.load_lora_for_models)),
            (comfy.clip_vision, "load", Vision),
            (comfy.controlnet, "load_controlnet", _control_net),
        ):
            patches.enter_context(patch.object(owner, name, stand_in))
        yield


def write_files(graph: Graph, root: Path) -> None:
    """A small file for each that the graph names."""
    writers = {"LoadImage": _write_picture, "LoadVideo": _write_video, "LoadAudio": _write_sound}
    writers["Painter"] = writers["LoadImageOutput"] = _write_picture
    (root / "input").mkdir(parents=True, exist_ok=True)
    for node in graph.values():
        for name, value in node["inputs"].items():
            if not isinstance(value, str):
                continue
            if MODEL_FILE.search(value):
                path = root / ("loras" if "lora" in name else "models") / value.replace("\\", "/")
                path.parent.mkdir(parents=True, exist_ok=True)
                (torch.save if path.suffix == ".ckpt" else save_file)({path.name: torch.zeros(1)}, path)
            elif node["class_type"] in writers and name in ("image", "file", "audio", "mask") and value:
                path = Path(folder_paths.get_annotated_filepath(value))
                path.parent.mkdir(parents=True, exist_ok=True)
                writers[node["class_type"]](path)


def _pixels(key: object) -> Any:
    coarse = _noise(key, 1, 3, HEIGHT // 16, WIDTH // 16)
    return (functional.interpolate(coarse, scale_factor=16).sigmoid()[0].movedim(0, -1) * 255).byte().numpy()


def _write_picture(path: Path) -> None:
    """Its right half is masked."""
    alpha = np.broadcast_to(255 * (np.arange(WIDTH) < WIDTH // 2), (HEIGHT, WIDTH)).astype(np.uint8)
    Image.fromarray(np.dstack([_pixels(path.name), alpha])).save(path, "PNG")


def _write_video(path: Path) -> None:
    with av.open(str(path), "w", format="mp4") as file:
        pictures, sound = file.add_stream("h264", rate=16), file.add_stream("aac", rate=16000, layout="mono")
        pictures.width, pictures.height = WIDTH, HEIGHT
        for number in range(FRAMES):
            file.mux(pictures.encode(av.VideoFrame.from_ndarray(_pixels(number))))
        frame = av.AudioFrame.from_ndarray(_noise(0, 1, 1000 * FRAMES).tanh().numpy(), "fltp", "mono")
        frame.sample_rate = 16000
        file.mux([*pictures.encode(), *sound.encode(frame), *sound.encode()])


def _write_sound(path: Path) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((_noise(0, 16000 * SECONDS) * 3000).short().numpy().tobytes())
