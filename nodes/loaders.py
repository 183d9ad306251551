"""The nodes that load the built-in and the paper's models, and the adapters."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import folder_paths
from comfy_api.latest import io

from ..adapter_file import AdapterInfo, digest
from ..host.builtin import catalog
from ..host.models.loading import built_in
from ..host.sampling.adapters import adapter_names, adapter_path, apply_adapter, loaded_adapter
from ..host.sampling.paper_student import load_paper_student
from ..host.sampling.student import Student
from ..host.sampling.teacher_match import missing_loras
from .common import Node, adapter_times, guidance_input, show_text, texts_feeding


class FewStepDemoLoader(Node):
    description = "A small model to try the pack on, with its text encoder and VAE."
    outputs = (
        io.Model.Output(tooltip="The teacher, which needs 20 to 32 steps on its own."),
        io.Clip.Output(tooltip="Reads the prompts that this model knows."),
        io.Vae.Output(tooltip="Converts between the model's pictures and its latent."),
    )

    @classmethod
    def inputs(cls) -> list[io.Input]:
        tooltip = "The first needs no download. This node's help gives each one's size, prompts and download."
        return [io.Combo.Input("model", options=list(catalog.LOADER_CHOICES), optional=True, tooltip=tooltip)]

    @classmethod
    def execute(cls, model: str | None = None) -> io.NodeOutput:
        found = built_in(catalog.chosen_on_loader(model))
        assert found is not None
        return io.NodeOutput(*found.load())


class FewStepPaperLoader(Node):
    description = "One of the Shortcut paper's own models, which draw at 256x256 with the sd-vae-ft-mse VAE."
    outputs = (
        io.Model.Output(tooltip="For FewStep Shortcut Sampler. It needs no adapter."),
        io.Clip.Output(tooltip="Takes an ImageNet class's name or number. For CelebA, the empty prompt."),
    )

    @classmethod
    def inputs(cls) -> list[io.Input]:
        names = folder_paths.get_filename_list("diffusion_models")
        return [io.Combo.Input("model_name", options=names, tooltip="A file that `fewstep import` wrote.")]

    @classmethod
    def execute(cls, model_name: str) -> io.NodeOutput:
        path = folder_paths.get_full_path_or_raise("diffusion_models", model_name)
        return io.NodeOutput(*load_paper_student(Path(path)))


def _describe(loaded: Student, base: Any) -> str:
    """The text under a loader. What the user must set comes first, since the node may show only a few lines."""
    lines = []
    if info := loaded.info:
        if info.for_steps:
            lines.append(f"steps: trained for {', '.join(map(str, info.for_steps))}")
        if info.method == "shortcut":
            lines.append("guidance {:g} to {:g}".format(*info.guidance))
        if note := missing_loras(base, info):
            lines.append(note)
        if learnt := ", ".join(dict.fromkeys(info.distilled.values())):
            lines.append(f"Has learnt {learnt}: take those nodes out. Patches of their kind are not applied again.")
    if loaded.was_merged:
        lines.append("Already merged into this checkpoint, so its weights are not added again")
    elif loaded.pairs:
        lines.append(f"All {loaded.modules} modules matched, and are kept apart from the quantised weights")
    else:
        lines.append(f"All {loaded.modules} modules matched")
    return "\n".join(lines)


def _show_notes(info: AdapterInfo | None, notes: list[str], ignores_negative: bool) -> None:
    """Writes under the sampler node that is running. A teacher at cfg 1 read no negative prompt either."""
    if info and ignores_negative and info.default_guidance > 1:
        texts = texts_feeding("negative")
        if texts and info.negative_digest not in map(digest, texts):
            notes = [*notes, "This negative prompt does nothing: the one that was used in training is built in."]
    show_text(None, "\n".join(notes))


class AdapterLoader(Node):
    method: Literal["flash", "shortcut"]
    own_inputs: tuple[io.Input, ...] = ()
    outputs = (io.Model.Output(tooltip="The model with the adapter, for any sampler node."),)

    @classmethod
    def inputs(cls) -> list[io.Input]:
        adapter = "A file in models/loras, a shipped adapter, or the output of FewStep Train."
        check_base = "Stops on a model whose weights are far from the adapter's base. Turn off to try anyway."
        always_merge = "On an fp8 or 4-bit model, merges the adapter as Load LoRA does: faster, but less exact."
        shipped = f"{catalog.DEFAULT_MODEL}_{cls.method}.safetensors"
        return [
            io.Model.Input("model", tooltip="The base model that the adapter was trained on, or a fine-tune of it."),
            io.Combo.Input("adapter", options=adapter_names(), default=shipped, tooltip=adapter),
            io.Float.Input("strength", default=1.0, min=0.0, max=2.0, step=0.01, tooltip="1 is as trained. 0 is off."),
            *cls.own_inputs,
            io.Boolean.Input("check_base", default=True, optional=True, tooltip=check_base),
            io.Boolean.Input("always_merge", default=False, optional=True, tooltip=always_merge),
        ]

    @classmethod
    def fingerprint_inputs(cls, **values: Any) -> list[int]:
        # The only method that runs when ComfyUI reuses the node's result, so it writes the node's text again.
        show_text(values.get("adapter"))
        return adapter_times(values)

    @classmethod
    def execute(
        cls, model: Any, adapter: str, strength: float, guidance: float = 0.0, check_base: bool = True,
        always_merge: bool = False,
    ) -> io.NodeOutput:  # fmt: skip
        show_text(adapter, "")
        patched = apply_adapter(
            model, adapter_path(adapter), strength, cls.method, guidance or None, check_base, always_merge
        )
        loaded = loaded_adapter(patched)
        assert loaded is not None
        replace(loaded, show_notes=partial(_show_notes, loaded.info)).attach_to(patched)
        text = _describe(loaded, model)
        logging.info("FewStep: %s: %s", adapter, text)
        show_text(adapter, text)
        return io.NodeOutput(patched)


class FewStepFlashLoader(AdapterLoader):
    description = "Loads a Flash Diffusion LoRA in any key style, and stops unless every module matches."
    method = "flash"


class FewStepShortcutPatch(AdapterLoader):
    description = "Adds a Shortcut adapter's LoRA, and its step-size and guidance inputs, to a model."
    method = "shortcut"
    own_inputs = (guidance_input("The teacher's CFG, for stock samplers. 0 is FluxGuidance's, or else as trained."),)
