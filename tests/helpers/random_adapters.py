"""Adapters with random weights for any model, made with no training code."""

import torch
from fewstep.adapter_file import EMBEDDING_PREFIX, AdapterInfo, write_adapter
from fewstep.host.models.families import family_of
from fewstep.host.models.fingerprint import take_fingerprint
from fewstep.host.models.step_hook import usual_embedder
from fewstep.samplers.embedding import StepEmbedding
from fewstep.samplers.placement import Placement

# What release 0.2 gave an adapter for SD1.5.
LOWERED = {"flash": Placement(0.9345, 4.0, 0.5633), "shortcut": Placement(0.9345, 4.0)}


def random_adapter(model, path, method, size=0.1, **recorded):
    generator, network, tensors = torch.Generator().manual_seed(0), model.model.diffusion_model, {}
    for name, layer in network.named_modules():
        if hasattr(layer, "in_features") or isinstance(layer, torch.nn.Conv2d):
            outputs, *inputs = layer.weight.shape
            down = torch.randn(2, *inputs, generator=generator) * layer.weight.shape[1:].numel() ** -0.5
            up = size * torch.randn(outputs, 2, *[1] * len(inputs[1:]), generator=generator)
            parts = {"lora_A.weight": down, "lora_B.weight": up, "alpha": torch.tensor(2.0)}
            tensors |= {f"diffusion_model.{name}.{part}": value for part, value in parts.items()}
    if method == "shortcut":
        embedder = recorded.setdefault("embedder", family_of(model).embedder or usual_embedder(network))
        *_, last = network.get_submodule(embedder).parameters()
        for name, weight in StepEmbedding(len(last)).state_dict().items():
            tensors[EMBEDDING_PREFIX + name] = 0.05 * torch.randn(weight.shape, generator=generator)
    values = {"method": method, "family": family_of(model).name, "fingerprint": take_fingerprint(model), "shift": None}
    values |= {"guidance": (1, 4), "default_guidance": 2, "task": "text"}
    write_adapter(path, tensors, AdapterInfo(**values | recorded))
    return path
