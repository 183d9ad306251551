"""A custom node pack with the habits of the popular ones. A test puts it in custom_nodes."""

import comfy.model_management
import comfy.samplers
import folder_paths
import torch

import nodes as stock

KEPT = {}
TEXT, NUMBER, WHOLE = ("STRING", {}), ("FLOAT", {}), ("INT", {})


def node(returns, **inputs):
    """A node class from a function."""
    sockets = {name: (kind,) if isinstance(kind, str) else kind for name, kind in inputs.items()}
    members = {"RETURN_TYPES": tuple(returns.split()), "FUNCTION": "run", "INPUT_TYPES": lambda: {"required": sockets}}

    def make(function):
        kind = type(function.__name__, (), members | {"run": staticmethod(function)})
        NODE_CLASS_MAPPINGS[function.__name__] = kind
        return kind

    return make


NODE_CLASS_MAPPINGS = {}


@node("MODEL CONDITIONING CONDITIONING LATENT VAE CLIP", file=TEXT, positive=TEXT, negative=TEXT, side=WHOLE)
def AllInOneLoader(file, positive, negative, side):
    """Loads, encodes and makes the latent, and keeps each checkpoint for as long as the process lives."""
    if file not in KEPT:
        KEPT[file] = stock.CheckpointLoaderSimple().load_checkpoint(file)
        KEPT[file][1].cond_stage_model = torch.nn.Linear(2, 2)
    model, clip, vae = KEPT[file]
    conds = [stock.CLIPTextEncode().encode(clip, words)[0] for words in (positive, negative)]
    return model, *conds, {"samples": torch.zeros(1, 4, side // 8, side // 8)}, vae, clip


@node(
    "LATENT MODEL",
    model="MODEL",
    positive="CONDITIONING",
    negative="CONDITIONING",
    latent_image="LATENT",
    optional_vae="VAE",
)
def AllInOneSampler(model, positive, negative, latent_image, optional_vae):
    """An output node that hands its model on."""
    return stock.KSampler().sample(model, 0, 3, 2.5, "euler", "simple", positive, negative, latent_image)[0], model


AllInOneSampler.OUTPUT_NODE = True


@node("MODEL CONDITIONING LATENT", model="MODEL", positive="CONDITIONING", latent="LATENT")
def Bundle(model, positive, latent):
    """All that it carries then lies upstream of the sampler's model."""
    return model, positive, latent


@node("MODEL", model="MODEL")
def LoraList(model, **rows):
    """Passes over a file that it cannot find."""
    for row in rows.values():
        if row["on"] and folder_paths.get_full_path("loras", row["lora"]):
            [model] = stock.LoraLoaderModelOnly().load_lora_model_only(model, row["lora"], row["strength"])
    return (model,)


LoraList.INPUT_TYPES = lambda: {"required": {"model": ("MODEL",)}, "optional": {"a": ("*",), "b": ("*",)}}


@node("MODEL", model="MODEL", sage_attention=TEXT)
def FastKernels(model, sage_attention):
    if sage_attention != "disabled":
        raise ImportError("No module named 'sageattention'")
    return (model,)


@node("MODEL", model="MODEL", scale=NUMBER)
def LastRowPatch(model, scale):
    """Replaces a module's forward, and takes the last row of any pass for the prompt's."""
    model, layer = model.clone(), model.model.diffusion_model.final_layer
    usual = layer.forward

    def forward(x, *more):
        return usual(torch.cat([x[:-1], x[-1:] * torch.linspace(1, scale, x.shape[-1])]), *more)

    model.add_object_patch("diffusion_model.final_layer.forward", forward)
    return (model,)


@torch.inference_mode()
def picture_prompt(width):
    return torch.linspace(-1, 1, width)


@node("MODEL", model="MODEL")
def PicturePromptPatch(model):
    """As IPAdapter: an embedding from inference mode, and a hidden layer in the precision that ComfyUI names."""
    model, last = model.clone(), model.model.diffusion_model.final_layer
    usual, width, dtype = last.forward, last.linear.in_features, comfy.model_management.unet_dtype()
    KEPT["layer"] = layer = torch.nn.Linear(width, width, dtype=dtype)
    embedding = picture_prompt(width).to(dtype)
    model.add_object_patch("diffusion_model.final_layer.forward", lambda x, *more: usual(layer(x) * embedding, *more))
    return (model,)


class Stepwise(comfy.samplers.CFGGuider):
    def set_cfg(self, scales):
        self.cfg = scales

    def predict_noise(self, x, timestep, model_options, seed=None):
        step = int((model_options["transformer_options"]["sample_sigmas"][1:-1] >= timestep[0] - 1e-4).sum())
        sides = self.conds["negative"], self.conds["positive"]
        return comfy.samplers.sampling_function(self.inner_model, x, timestep, *sides, self.cfg[step], model_options)


@node("GUIDER", model="MODEL", positive="CONDITIONING", negative="CONDITIONING")
def StepwiseGuider(model, positive, negative):
    guider = Stepwise(model)
    guider.set_conds(positive, negative)
    guider.set_cfg([4.0, 2.0, 1.0])
    return (guider,)
