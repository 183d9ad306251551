"""FewStep: distil a diffusion model to 1-4 steps and sample it in ComfyUI."""

from typing import Any

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    # Imported here so that the command line can load this package before ComfyUI is on the path.
    from .nodes import FewStepExtension

    return FewStepExtension()
