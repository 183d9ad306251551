"""Trains the prompt path on the frozen model, by plain denoising."""

import random
from collections.abc import Sequence

import torch
from fewstep.host.builtin import cifar10
from fewstep.host.builtin import cifar10_text as text
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from .captions import Label, caption

UPDATES, BATCH_SIZE, RATE = 1000, 12, 4e-3
CAPTIONS_PER_PICTURE, COMPONENTS = 4, 48
# So that a prompt may leave out the colour or the setting.
OMITTED_SHARE = 0.15
# The prompt decides most while the picture is still under this much noise.
MEDIAN_SIGMA, SIGMA_SPREAD = 3.0, 0.9


def _embeddings(labels: Sequence[Label]) -> Tensor:
    """As (pictures, captions, width)."""
    chance = random.Random(0)

    def shortened(label: Label) -> Label:
        colour, setting = (None if chance.random() < OMITTED_SHARE else part for part in (label.colour, label.setting))
        return Label(label.subject, colour, setting)

    captions = [caption(shortened(label), chance) for label in labels for _ in range(CAPTIONS_PER_PICTURE)]
    distinct = sorted(set(captions))
    vectors = torch.cat([text.encode_prompts(distinct[i : i + 256]) for i in range(0, len(distinct), 256)])
    return vectors[[distinct.index(each) for each in captions]].unflatten(0, (len(labels), -1))


def _whitening(vectors: Tensor) -> Tensor:
    """Drops what all captions share, which guidance would multiply, and evens out what tells them apart."""
    shared = functional.normalize(vectors.mean(0), dim=0)
    _, sizes, directions = torch.linalg.svd(vectors - (vectors @ shared)[:, None] * shared, full_matrices=False)
    # Only halfway, since the weakest directions are mere wording.
    return (directions * (len(vectors) / (sizes * sizes[COMPONENTS // 3])).sqrt()[:, None])[:COMPONENTS]


def train_prompt_path(pictures: Tensor, labels: Sequence[Label]) -> dict[str, Tensor]:
    torch.manual_seed(0)
    vectors, pretrained = _embeddings(labels), cifar10.pretrained_weights(cifar10.download())
    whitening, network = _whitening(vectors.flatten(0, 1)), text.Cifar10TextUNet(torch.bfloat16).eval()
    trained = {
        "prompt_in.weight": torch.randn(text.HIDDEN_WIDTH, COMPONENTS) * COMPONENTS**-0.5,
        "prompt_out.weight": torch.randn(text.PROMPT_WIDTH, text.HIDDEN_WIDTH) * text.HIDDEN_WIDTH**-0.5,
        "prompt_gate.weight": torch.zeros(text.PROMPT_WIDTH, network.temb_ch),
        "prompt_gate.bias": torch.zeros(text.PROMPT_WIDTH),
    }
    for name in filter(lambda name: name.endswith("temb_proj.weight"), pretrained):
        trained[name] = torch.zeros(len(pretrained[name]), text.PROMPT_WIDTH)
    frozen = {name: weight.bfloat16() for name, weight in pretrained.items()}

    def shipped() -> dict[str, Tensor]:
        return trained | {"prompt_in.weight": trained["prompt_in.weight"] @ whitening}

    optimizer = torch.optim.AdamW([each.requires_grad_() for each in trained.values()], RATE, (0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / UPDATES))
    sigmas = text.sdxl_log_sigmas().exp().float()
    for _ in (bar := trange(UPDATES, mininterval=30)):
        rows = torch.randint(len(pictures), (BATCH_SIZE,))
        data = torch.where(torch.rand(BATCH_SIZE, 1, 1, 1) < 0.5, pictures[rows], pictures[rows].flip(-1))
        context = vectors[rows, torch.randint(CAPTIONS_PER_PICTURE, (BATCH_SIZE,))][:, None]
        wanted = MEDIAN_SIGMA * (SIGMA_SPREAD * torch.randn(BATCH_SIZE)).exp()
        timesteps = torch.searchsorted(sigmas, wanted).clamp(max=len(sigmas) - 1)
        sigma, noise = sigmas[timesteps].view(-1, 1, 1, 1), torch.randn_like(data)
        x = (data + sigma * noise) / (1 + sigma**2).sqrt()
        weights = text.with_prompt_path(frozen, {name: weight.bfloat16() for name, weight in shipped().items()})
        found = torch.func.functional_call(network, weights, (x.bfloat16(), timesteps, context.bfloat16()))
        # The error of v-prediction. That of the noise alone is tiny where the prompt matters.
        loss = ((1 + sigma**2) * (found - noise).square()).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=loss.item(), refresh=False)
    return {name: weight.detach().half() for name, weight in shipped().items()}
