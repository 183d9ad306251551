"""The key `task`: the stock nodes that bring the data's pictures to a text-to-image sampler."""

from typing import Any

from torch import Tensor

from ...errors import FewStepError
from ...graph import Link, add, feeding, output
from ..models.families import Family
from .choice import guider_of
from .input_images import picture_node
from .own_nodes import CALL
from .shorthand import Builder

# By the channels that a UNet takes beside the latent.
UNETS = {
    0: ("an ordinary model", ("text", "inpaint", "canny", "depth", "edit")),
    3: ("the x4 upscaler", ("upscale",)),
    4: ("an image-conditioned model", ("face_swap",)),
    5: ("an inpainting model", ("inpaint", "face_swap")),
}


def extra_channels(model: Any) -> int:
    config = model.model_config.unet_config
    is_unet = "model_channels" in config and "context_dim" in config
    return config["in_channels"] - config["out_channels"] if is_unet else 0


def require_task_fits(model: Any, family: Family, task: str) -> None:
    kind, tasks = UNETS.get(extra_channels(model), ("a model with inputs of its own", ("",)))
    if task not in tasks:
        raise FewStepError(f"task: this is {kind}, which can learn {' or '.join(tasks)}, not {task}.", key="task")
    if task == "edit" and not family.takes_references:
        raise FewStepError(f"task: {family.name} takes no reference picture. Give your edit graph as workflow.")
    config = model.model_config.unet_config
    taken = config.get("in_dim" if "ffn_dim" in config else "in_channels", 0)
    if not extra_channels(model) and family.name != "Chroma" and taken > model.latent_format.latent_channels:
        raise FewStepError("model: it starts from a picture, so files alone do not describe it. Give workflow.")


def add_task(build: Builder, sampler: str, model: Any, family: Family, task: str, vae: Link) -> None:
    graph, node = build.graph, build.node
    sampling, guiding = graph[sampler]["inputs"], graph[guider_of(graph, sampler)]["inputs"]
    sides = [name for name in ("positive", "conditioning", "negative") if name in guiding]

    def picture(kind: str) -> Link:
        """Its second output is the item's mask."""
        return add(graph, CALL, **picture_node(kind)["inputs"])

    def condition(kind: str, **inputs: Any) -> Link:
        made = node(kind, positive=guiding[sides[0]], negative=guiding[sides[-1]], **inputs)
        guiding.update({side: output(made, number) for number, side in enumerate(sides)})
        return output(made, 2)

    if task == "upscale":
        settings = {"scale_ratio": 4.0, "noise_augmentation": 0.0}
        sampling["latent_image"] = condition("SD_4XUpscale_Conditioning", images=picture("lowres"), **settings)
    elif task in ("canny", "depth"):
        path = build.file("control", str(build.source.control), "controlnet")
        control = node("ControlNetLoader", control_net_name=path)
        window = {"strength": 1.0, "start_percent": 0.0, "end_percent": 1.0}
        condition("ControlNetApplyAdvanced", control_net=control, image=picture("control"), vae=vae, **window)
    elif task == "edit":
        image = picture("image")
        for key in feeding(graph, guider_of(graph, sampler), sides):
            if family.edit_node and graph[key]["class_type"] == "CLIPTextEncode":
                own, is_plus = graph[key]["inputs"], family.edit_node == "TextEncodeQwenImageEditPlus"
                seen = {"image1": image, "image2": picture("face")} if is_plus else {"image": image}
                made = node(str(family.edit_node), clip=own["clip"], prompt=own["text"], **seen)
                graph[key] = graph.pop(made[0])
        for reference in (image, picture("face")):
            latent = build.runner.call(graph, "reference", _reference, vae=vae, value=reference)
            guiding.update({side: node("ReferenceLatent", conditioning=guiding[side], latent=latent) for side in sides})
    elif task == "inpaint" and extra_channels(model):
        image = picture("image")
        inputs = {"vae": vae, "pixels": image, "mask": output(image, 1), "noise_mask": False}
        sampling["latent_image"] = condition("InpaintModelConditioning", **inputs)
    else:
        image = picture("image")
        if task == "face_swap":
            face = picture("pasted" if extra_channels(model) == 5 else "face")
            condition("InstructPixToPixConditioning", vae=vae, pixels=face)
        source = node("VAEEncode", pixels=image, vae=vae)
        sampling["latent_image"] = node("SetLatentNoiseMask", samples=source, mask=output(image, 1))


def _reference(vae: Any, value: Tensor | None) -> tuple[dict[str, Tensor] | None]:
    return (None if value is None else {"samples": vae.encode(value)},)
