"""Custom nodes for the test server: one counts a model's calls, and two sample as those of popular packs do."""

from pathlib import Path

import comfy.samplers
import folder_paths

import nodes


class CountCalls:
    """Adds a mark to the file `calls` in the output folder for each prompt that the model is called on."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "patch", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model):
        def count(apply_model, call):
            with (Path(folder_paths.get_output_directory()) / "calls").open("a") as file:
                file.write("." * len(call["cond_or_uncond"]))
            return apply_model(call["input"], call["timestep"], **call["c"])

        model = model.clone()
        model.set_model_unet_function_wrapper(count)
        return (model,)


class ToPipe:
    RETURN_TYPES, FUNCTION, CATEGORY = ("BASIC_PIPE",), "bundle", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "positive": ("CONDITIONING",), "negative": ("CONDITIONING",)}}

    def bundle(self, model, positive, negative):
        return ((model, positive, negative),)


class PipeDetailer:
    RETURN_TYPES, FUNCTION, CATEGORY = ("LATENT",), "sample", "tests"
    SAMPLERS = comfy.samplers.KSampler.SAMPLERS

    @classmethod
    def INPUT_TYPES(cls):
        settings = {"steps": ("INT",), "cfg": ("FLOAT",), "denoise": ("FLOAT", {"step": 0.01})}
        settings |= {"sampler_name": (cls.SAMPLERS,), "scheduler": (comfy.samplers.KSampler.SCHEDULERS,)}
        return {"required": {"basic_pipe": ("BASIC_PIPE",), "samples": ("LATENT",), **settings}}

    def sample(self, basic_pipe, samples, steps, cfg, denoise, sampler_name, scheduler):
        model, *prompts = basic_pipe
        name = sampler_name.rpartition("/")[2]
        return nodes.common_ksampler(model, 1, steps, cfg, name, scheduler, *prompts, samples, denoise)


class OwnSolvers(PipeDetailer):
    SAMPLERS = ["linear/euler"]


NODE_CLASS_MAPPINGS = {each.__name__: each for each in (CountCalls, ToPipe, PipeDetailer, OwnSolvers)}
