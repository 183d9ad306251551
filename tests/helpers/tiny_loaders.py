"""A custom node for the test server: it takes the place of any loader whose file is gigabytes."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent))

import tiny
import torch


class PhotoMaker:
    load_device = torch.device("cpu")

    def __call__(self, id_pixel_values, prompt_embeds, class_tokens_mask):
        return prompt_embeds + id_pixel_values.mean()


class Vae(tiny.Vae):
    def encode(self, pixels):
        """A video VAE takes a batch for the frames of one clip."""
        latent = super().encode(pixels)
        return latent[::4].transpose(0, 2) if self.is_video else latent


class TinyLoader:
    RETURN_TYPES = ("MODEL", "CLIP", "VAE", "CONTROL_NET", "PHOTOMAKER")
    FUNCTION, CATEGORY = "load", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": (list(tiny.MODELS),), "control": (["control_net", "t2i_adapter"],)}}

    def load(self, name, control):
        return tiny.build(name), tiny.Clip(), Vae(name), getattr(tiny, control)(), PhotoMaker()


NODE_CLASS_MAPPINGS = {"TinyLoader": TinyLoader}
