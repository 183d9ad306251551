"""Speed and memory."""

import gc
import io
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import comfy.model_management
import folder_paths
import latent_preview
import psutil
import torch
from fewstep.host.models import demo
from fewstep.host.sampling.adapters import apply_adapter
from fewstep.host.sampling.samplers import plan_for_adapter, run_sampler
from fewstep.host.training.assembly import Training
from fewstep.training.trainer import Trainer
from pack import ROOT
from PIL import Image

import nodes as stock

from .common import GUIDANCE, OUTPUT, Options, set_up, table
from .full_size import RandomFiles

PROMPTS = str(demo.FOLDER / "prompts.txt")


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _race(entrants: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds. The entrants take turns, and each warms up first, since clones reload a shared model."""
    times: dict[str, list[float]] = {name: [] for name in entrants}
    with torch.inference_mode():
        for _ in range(rounds):
            for name, run in entrants.items():
                run()
                started = _now()
                run()
                times[name].append(_now() - started)
    return {name: median(values) for name, values in times.items()}


def _node(model: Any, positive: Any, latent: dict[str, Any]) -> Callable[[], object]:
    return lambda: run_sampler(
        model, plan_for_adapter(model, 4), positive, latent, 0, callback=latent_preview.prepare_callback(model, 4)
    )


def _ksampler(model: Any, positive: Any, latent: dict[str, Any], steps: int, cfg: float) -> Callable[[], object]:
    return lambda: stock.common_ksampler(model, 0, steps, cfg, "euler", "simple", positive, positive, latent)


def _full_size_run(name: str, scratch: Path, **settings: Any) -> tuple[Training, Trainer]:
    return set_up({"model": name, "data": PROMPTS, "output": str(scratch)} | settings, scratch, RandomFiles(name))


def _release() -> None:
    comfy.model_management.unload_all_models()
    gc.collect()
    comfy.model_management.soft_empty_cache()


def _against_stock(
    label: str, base: Any, adapters: dict[str, Path], positive: Any, latent: Any, rounds: int
) -> list[Any]:
    entrants = {
        "stock": _ksampler(base, positive, latent, 4, 1.0),
        "teacher": _ksampler(base, positive, latent, 32, GUIDANCE),
    }
    entrants |= {
        method: _node(apply_adapter(base, path, 1.0, method), positive, latent)  # type: ignore[arg-type]
        for method, path in adapters.items()
    }
    teacher = _race({"teacher": entrants.pop("teacher")}, 2)["teacher"]
    seconds = _race(entrants, rounds)
    return [
        [f"{label}, {method}", f"{seconds[method]:.3f}", name, f"{other:.3f}", f"{seconds[method] / other:.3f}"]
        for method in adapters
        for name, other in (("KSampler, 4 calls", seconds["stock"]), ("the teacher's 64 calls", teacher))
    ]


def _against_diffusers(options: Options) -> list[Any]:
    """A merged LoRA costs nothing per call on either side, so both run plain weights of the same architecture."""
    import diffusers

    device = comfy.model_management.get_torch_device()
    dtype, side = (torch.float16, 64) if options.on_gpu else (torch.bfloat16, 32)
    files = RandomFiles("SD15")
    with tempfile.TemporaryDirectory() as scratch:
        path = _full_size_run("SD15", Path(scratch), method="flash", adversarial=0, dmd=0)[0].export(Path(scratch))
        model = apply_adapter(files.load_model(dtype), path, 1.0, "flash")
    positive = files.encode_from_tokens_scheduled(1)
    unet = diffusers.UNet2DConditionModel(cross_attention_dim=768).to(device, dtype).eval()
    scheduler = diffusers.LCMScheduler()

    def theirs() -> object:
        scheduler.set_timesteps(4, device)
        x, text = torch.randn(1, 4, side, side).to(device, dtype), positive[0][0].to(device, dtype)
        for timestep in scheduler.timesteps:
            x = scheduler.step(unet(x, timestep, text).sample, timestep, x).prev_sample
        return x.cpu()

    ours = _node(model, positive, {"samples": torch.zeros(1, 4, side, side)})
    mine, other = _race({"ours": ours, "theirs": theirs}, 3).values()
    return [
        f"SD1.5 at {8 * side} px, flash",
        f"{mine:.3f}",
        "diffusers, LCMScheduler",
        f"{other:.3f}",
        f"{mine / other:.3f}",
    ]


def sampling(options: Options) -> str:
    adapters = {method: demo.FOLDER / f"demo_{method}.safetensors" for method in ("shortcut", "flash")}
    positive, latent = demo.DemoClip().encode_from_tokens_scheduled(0), {"samples": torch.zeros(32, 4, 14, 14)}
    rows = _against_stock("Demo, 32 images", demo.load_demo(), adapters, positive, latent, 5 if options.quick else 15)
    for name, side in (("SD15", 64), ("SDXL", 128), ("Flux", 128)) if options.on_gpu else ():
        with tempfile.TemporaryDirectory() as scratch:
            path = _full_size_run(name, Path(scratch), method="shortcut", adversarial=0, dmd=0)[0].export(Path(scratch))
            _release()
            files, latent = RandomFiles(name), {"samples": torch.zeros(1, 4, side, side)}
            positive = files.encode_from_tokens_scheduled(1)
            rows += _against_stock(name, files.load_model(torch.bfloat16), {"shortcut": path}, positive, latent, 3)
        _release()
    if not options.quick:
        rows.append(_against_diffusers(options))
    return table(["Ours at 4 steps", "Seconds", "Baseline", "Seconds", "Ours ÷ baseline"], rows)


@contextmanager
def _timing_model_and_optimiser(training: Training, trainer: Trainer) -> Iterator[list[float]]:
    """Collects the time of every network's forward and backward passes, and of the optimiser's steps."""
    spent: list[float] = []
    head = getattr(getattr(trainer.objective, "realism", None), "discriminator", None)
    timed = [(training.base.model, "apply_model"), (torch.autograd, "backward"), (torch.autograd, "grad")]
    timed += [(optimizer, "step") for optimizer in trainer.optimizers.values()] + [(head, "forward")] * (
        head is not None
    )
    originals = [getattr(owner, name) for owner, name in timed]

    def with_clock(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            started = _now()
            try:
                return function(*args, **kwargs)
            finally:
                spent.append(_now() - started)

        return run

    for (owner, name), original in zip(timed, originals, strict=True):
        setattr(owner, name, with_clock(original))
    try:
        yield spent
    finally:
        for (owner, name), original in zip(timed, originals, strict=True):
            setattr(owner, name, original)


def _training_row(label: str, training: Training, trainer: Trainer) -> list[str]:
    """Of a whole short run, so that both of its halves count."""
    updates = training.plan.config.steps

    def size(tensors: Any) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    with _timing_model_and_optimiser(training, trainer) as spent:
        started = _now()
        for _ in range(updates):
            trainer.update()
        total = _now() - started
    base = size(weight for name, weight in training.base.model.named_parameters() if "lora_" not in name)
    learnt = size(weight for network in trainer.networks.values() for weight in network.values())
    moments = [
        value
        for optimizer in trainer.optimizers.values()
        for state in optimizer.state.values()
        for value in state.values()
    ]
    state = size([*trainer.gradients.values(), *moments])
    peak = f"{torch.cuda.max_memory_reserved() / 1e9:.1f}" if training.base.device.type == "cuda" else "no GPU"
    shares = [f"{(base + learnt) / base:.2f}", f"{(base + learnt + state) / base:.2f}"]
    return [label, f"{total / updates:.2f}", f"{1 - sum(spent) / total:.1%}", f"{base / 1e9:.3g}", *shares, peak]


def training(options: Options) -> str:
    rows = [
        _training_row(f"Demo, {method}", *set_up({"method": method, "model": "demo", "steps": 64}, OUTPUT))
        for method in ("shortcut", "flash")
    ]
    small = {"steps": 2, "accumulation": 1, "resolution": 64, "batch_size": 1, "teacher_steps": 2, "precision": "bf16"}
    for name in ("SD15", "SDXL", "Flux") if options.on_gpu else ("SD15", "SDXL"):
        with tempfile.TemporaryDirectory() as scratch:
            if options.on_gpu:
                torch.cuda.reset_peak_memory_stats()
            settings = {"method": "flash", "steps": 16} | ({} if options.on_gpu else small)
            label = f"{name}, flash" + ("" if options.on_gpu else ", 64 px")
            rows.append(
                _training_row(
                    label,
                    *_full_size_run(name, Path(scratch), **settings),
                )
            )
        _release()
    header = ["Run", "Seconds an update", "Outside networks and optimiser", "Base, GB", "All weights ÷ base"]
    return table([*header, "With gradients and optimiser ÷ base", "Peak GPU memory, GB"], rows)


def _write_shards(folder: Path, count: int) -> None:
    for first in range(0, count, 5000):
        with tarfile.open(folder / f"{first}.tar", "w") as shard:
            for number in range(first, first + 5000):
                png = io.BytesIO()
                Image.new("RGB", (112, 112), tuple(number.to_bytes(3, "big"))).save(png, "PNG", compress_level=1)
                for suffix, content in (("png", png.getvalue()), ("txt", demo.CLASSES[number % 10].encode())):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))


def data(options: Options) -> str:
    rows = []
    for count in (10_000,) if options.quick else (10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            shards, config = Path(folder, "shards"), Path(folder, "run.yaml")
            shards.mkdir()
            _write_shards(shards, count)
            config.write_text("{method: flow, model: demo, steps: 5, report_samples: 0, device: cpu}")
            comfyui = Path(folder_paths.__file__).parent
            command = [
                ROOT / "train.py",
                config,
                "--comfyui",
                comfyui,
                "--data",
                shards,
                "--output",
                Path(folder, "run"),
            ]
            process, peak = psutil.Popen([sys.executable, *map(str, command)], stderr=subprocess.DEVNULL), 0
            while process.poll() is None:
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.05)
            if process.returncode:
                raise RuntimeError(f"The trainer failed on {count} items.")
            rows.append(
                [f"{count:,}", f"{peak / 1e6:.0f}", f"{Path(folder, 'run/cache.sqlite').stat().st_size / 1e6:.0f}"]
            )
    return table(["Items", "Peak memory of the trainer, MB", "Cache on disk, MB"], rows)


SECTIONS = {"sampling": sampling, "training": training, "data": data}
