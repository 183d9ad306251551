"""The ComfyUI nodes: schemas, and a thin `execute` over `host`."""

from comfy_api.latest import ComfyExtension, io

from ..host.bootstrap import remember_server
from .compare import FewStepCompare
from .loaders import FewStepDemoLoader, FewStepFlashLoader, FewStepPaperLoader, FewStepShortcutPatch
from .samplers import FewStepCustomSampler, FewStepFlashSampler, FewStepGuidedShortcutSampler, FewStepShortcutSampler
from .train.node import FewStepTrain
from .train.routes import add_routes


class FewStepExtension(ComfyExtension):
    def __init__(self) -> None:
        # Not in on_load, which ComfyUI v0.3.75 never calls.
        add_routes()
        remember_server()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            FewStepDemoLoader,
            FewStepPaperLoader,
            FewStepFlashLoader,
            FewStepShortcutPatch,
            FewStepFlashSampler,
            FewStepShortcutSampler,
            FewStepGuidedShortcutSampler,
            FewStepCustomSampler,
            FewStepTrain,
            FewStepCompare,
        ]
