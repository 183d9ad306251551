"""The Shortcut paper's FID table, from its own model or from our adapter for its 128-step model. Needs a card.

python scripts/paper_models.py fid MODEL STATS
python scripts/paper_models.py distil MODEL STATS [--key value ...]
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pack
import torch

VAE = "vae-ft-mse-840000-ema-pruned.safetensors"
BATCH = 50


def teacher_graph(model: str, vae: str, has_classes: bool) -> dict[str, Any]:
    """Any graph with the loader stands for its 128-step model."""
    sampler = {"model": ["1", 0], "positive": ["2", 0], "latent_image": ["3", 0], "seed": 0, "steps": 4, "denoise": 1.0}
    nodes = [
        ("FewStepPaperLoader", {"model_name": model}),
        ("CLIPTextEncode", {"clip": ["1", 1], "text": "0" if has_classes else ""}),
        ("EmptyLatentImage", {"width": 256, "height": 256, "batch_size": 1}),
        ("FewStepShortcutSampler", sampler),
        ("VAELoader", {"vae_name": vae}),
        ("VAEDecode", {"samples": ["4", 0], "vae": ["5", 0]}),
        ("SaveImage", {"images": ["6", 0], "filename_prefix": "paper"}),
    ]
    return {str(key): {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in enumerate(nodes, 1)}


def distil(arguments: argparse.Namespace, has_classes: bool, overrides: list[str]) -> Path:
    from fewstep.cli.main import split_overrides
    from fewstep.run.run import train
    from fewstep.run.storage.folder import RunFolder
    from fewstep.training.config_file import build_config

    output = pack.ROOT / "runs/bench" / Path(arguments.model).stem
    output.parent.mkdir(parents=True, exist_ok=True)
    graph = output.with_suffix(".json")
    graph.write_text(json.dumps(teacher_graph(arguments.model, arguments.vae, has_classes)))
    settings = {"method": "shortcut", "workflow": str(graph), "output": str(output), "device": arguments.device}
    if not (config := train(build_config(settings | split_overrides(overrides)))):
        raise SystemExit("Stopped. The same command goes on.")
    return RunFolder(config.folder).adapter


@torch.no_grad()
def fid(model: Any, clip: Any, steps: int, cfg: float, arguments: argparse.Namespace) -> float:
    """On classes drawn at random, as the authors do."""
    from fewstep.evaluation.metrics import Inception
    from fewstep.host.sampling.own_samplers import plan_for_adapter, run_sampler
    from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
    from tqdm import tqdm

    import nodes

    [vae], inception = nodes.VAELoader().load_vae(arguments.vae), Inception(model.load_device)
    labels = torch.randint(clip.classes, (arguments.count,), generator=torch.Generator().manual_seed(0))
    plan, no_class, features = plan_for_adapter(model, steps), clip.encode_from_tokens_scheduled(None), []
    for seed, batch in enumerate(tqdm(labels.split(BATCH), f"{steps} steps")):
        rows = [clip.encode_from_tokens_scheduled(clip.labels.get(str(label)))[0][0] for label in batch.tolist()]
        empty = {"samples": torch.zeros(len(batch), 4, 32, 32)}
        samples = run_sampler(model, plan, [[torch.cat(rows), {}]], empty, seed, no_class, cfg)["samples"]
        features.append(inception((vae.decode(samples).clamp(0, 1) * 255).round().byte()))
    ours = fid_features_to_statistics(torch.cat(features))
    return fid_statistics_to_metric(ours, dict(np.load(arguments.stats)), False)["frechet_inception_distance"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("command", choices=["fid", "distil"])
    parser.add_argument("model", help="what `fewstep import` wrote, by its name in models/diffusion_models")
    parser.add_argument("stats", type=Path, help="the authors' .npz file for the model's data set")
    parser.add_argument("--vae", default=VAE, help="a name in models/vae")
    parser.add_argument("--count", type=int, default=50_000, help="pictures for each figure")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--comfyui", type=Path)
    arguments, overrides = parser.parse_known_args()
    if overrides and arguments.command == "fid":
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    if not arguments.stats.is_file():
        parser.error(f"there is no {arguments.stats}")
    pack.start(arguments.comfyui, arguments.device)
    from fewstep.host.models.paper import GUIDANCE
    from fewstep.host.sampling.adapters import apply_adapter
    from fewstep.nodes.loaders import FewStepPaperLoader

    model, clip = FewStepPaperLoader.execute(arguments.model).result
    columns = {128: GUIDANCE if clip.labels else 1.0, 4: 1.0, 1: 1.0}
    if arguments.command == "distil":
        adapter = distil(arguments, bool(clip.labels), overrides)
        model, columns = apply_adapter(model, adapter, 1, "shortcut"), {4: 1.0}
    for steps, cfg in columns.items():
        print(f"FID of {arguments.count} pictures at {steps} steps: {fid(model, clip, steps, cfg, arguments):.2f}")


if __name__ == "__main__":
    main()
