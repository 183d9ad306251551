"""Optimisers, and the moving average of the weights."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..adapter_file import EMBEDDING_PREFIX
from ..errors import FewStepError
from .config import Config
from .torch_internals import add_each_, lerp_each, lerp_each_, mul_each_

# A short memory suits a short run from trained weights.
MOMENTUM, SCRATCH_MOMENTUM = 0.8, 0.95
# The step embedding is all that tells a student of its jump, and starts from nothing.
EMBEDDING_RATE = 4.0
ADAM_BETAS = (0.9, 0.99)
# The quintic a x + b x^3 + c x^5 of Jordan et al.'s Muon, chosen for its steep slope at zero.
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
# The typical RMS of an AdamW update (Liu et al., arXiv 2502.16982). Muon's is scaled to match it.
ADAMW_UPDATE_RMS = 0.2


def orthogonalise(matrices: Tensor) -> Tensor:
    """Pushes every singular value of a stack of matrices towards 1, by five Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum, scaled to take AdamW's learning rates.

    Torch has its own only from 2.9, and steps one matrix at a time; a LoRA has hundreds of the same shape.
    """

    def __init__(
        self, parameters: list[nn.Parameter], lr: float, weight_decay: float, momentum: float, dtype: torch.dtype,
        scales: Mapping[nn.Parameter, float] | None = None,
    ) -> None:  # fmt: skip
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.scales = scales or {}
        # Gradients are too small for fp16's range.
        self.dtype = torch.float32 if dtype == torch.float16 else dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if not self.state[parameter]:
                    self.state[parameter]["momentum"] = torch.zeros_like(parameter)
                by_shape[parameter.shape, self.scales.get(parameter, 1)].append(parameter)
            for (_, scale), same in by_shape.items():
                gradients, momenta = [p.grad for p in same], [self.state[p]["momentum"] for p in same]
                lerp_each_(momenta, gradients, 1 - group["momentum"])
                ahead = torch.stack(lerp_each(gradients, momenta, group["momentum"])).flatten(2)
                updates = orthogonalise(ahead.to(self.dtype)).to(ahead.dtype).reshape(len(same), *same[0].shape)
                mul_each_(same, 1 - group["lr"] * group["weight_decay"])
                size = scale * group["lr"] * ADAMW_UPDATE_RMS * max(ahead.shape[1:]) ** 0.5
                add_each_(same, updates.unbind(), alpha=-size)


def build_optimizers(
    weights: dict[str, nn.Parameter], config: Config, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    """Their rate is set before each step."""
    parameters, lr, decay = list(weights.values()), 0.0, config.weight_decay
    if config.optimizer == "adamw8bit":
        try:
            from bitsandbytes.optim import AdamW8bit
        except Exception as error:  # A broken install raises all kinds.
            raise FewStepError(
                f"optimizer: adamw8bit needs a working bitsandbytes ({error}). Install it, or choose muon or adamw."
            ) from error
        return [AdamW8bit(parameters, lr=lr, betas=ADAM_BETAS, weight_decay=decay)]
    matrices = [p for p in parameters if config.optimizer == "muon" and p.ndim > 1]
    others = [p for p in parameters if config.optimizer != "muon" or p.ndim <= 1]
    optimizers: list[torch.optim.Optimizer] = []
    if matrices:
        quick = [weight for name, weight in weights.items() if name.startswith(EMBEDDING_PREFIX)]
        momentum, scale = (SCRATCH_MOMENTUM, 1) if config.from_scratch else (MOMENTUM, EMBEDDING_RATE)
        optimizers.append(Muon(matrices, lr, decay, momentum, dtype, dict.fromkeys(quick, scale)))
    if others:
        optimizers.append(torch.optim.AdamW(others, lr, betas=ADAM_BETAS, weight_decay=decay, fused=True))
    return optimizers


def optimizer_tensors(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The optimiser's `state_dict` as `<parameter index>/<key>`. Its hyperparameters follow from the config."""
    tensors = {}
    for index, state in optimizer.state_dict()["state"].items():
        for name, entry in state.items():
            # bitsandbytes nests its quantised state, and loads it flat too.
            for key, value in entry.items() if isinstance(entry, dict) else [(name, entry)]:
                # Copied because it also shares tables between weights, which safetensors refuses.
                tensors[f"{index}/{key}"] = torch.as_tensor(value).to("cpu", copy=True)
    return tensors


def load_optimizer_tensors(optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    state: dict[int, dict[str, Tensor | int]] = defaultdict(dict)
    for name, value in tensors.items():
        index, key = name.split("/")
        state[int(index)][key] = int(value) if value.dtype == torch.int64 else value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})


class Ema:
    """An exponential moving average of the student. At decay 0 it is the student, and holds nothing."""

    def __init__(self, parameters: dict[str, nn.Parameter], decay: float) -> None:
        self.decay = decay
        self.parameters = parameters if decay else {}
        self.values = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self.values:
            # A short memory at first, or a short run would average in its own starting point.
            decay = min(self.decay, (1 + step) / (10 + step))
            lerp_each_(list(self.values.values()), list(self.parameters.values()), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.data, self.values[name] = self.values[name], parameter.data
