"""Trains the prompt path on the frozen model. It starts as the subjects' steering, and denoising teaches the rest."""

import random
from collections import Counter
from collections.abc import Sequence

import torch
from fewstep.host.builtin import cifar10
from fewstep.host.builtin import cifar10_text as text
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from .captions import COLOURS, SETTINGS, SUBJECTS, Label, caption
from .steering import subject_directions

UPDATES, BATCH_SIZE, RATE = 600, 12, 2.5e-3
COMPONENTS, READING_UPDATES = 48, 400
# Denoising alone learns colours long before subjects, so the subjects start at this multiple of their steering.
STEERING = 1.4
# So that a prompt may leave out the colour or the setting.
OMITTED_SHARE = 0.15
# Captions that name another picture's colour or setting. Were all true, cfg 5 would burn one and fill the frame
# with the other.
WRONG_COLOUR_SHARE, WRONG_SETTING_SHARE = 0.15, 0.4
# The prompt decides most while the picture is still under this much noise.
MEDIAN_SIGMA, SIGMA_SPREAD = 2.5, 0.9
# A prompt in the blocks at full size leaves speckle.
UNPROMPTED_BLOCKS = ("down.0", "up.0")


def _draw_rows(labels: Sequence[Label]) -> Tensor:
    """The picture of every row of training. Clear subjects and rare words come more often."""
    subjects, colours, settings, _ = map(Counter, zip(*labels, strict=True))
    rarities = torch.tensor([subjects[it.subject] * colours[it.colour] * settings[it.setting] for it in labels]) ** -0.5
    weights = rarities * torch.tensor([3 if label.is_clear else 1 for label in labels])
    return torch.multinomial(weights, UPDATES * BATCH_SIZE, replacement=True)


def _as_captioned(label: Label, labels: Sequence[Label], chance: random.Random) -> Label:
    def source(wrong_share: float) -> Label:
        if chance.random() < OMITTED_SHARE:
            return label._replace(colour=None, setting=None)
        return chance.choice(labels) if chance.random() < wrong_share else label

    return label._replace(colour=source(WRONG_COLOUR_SHARE).colour, setting=source(WRONG_SETTING_SHARE).setting)


def _embeddings(captions: Sequence[str]) -> Tensor:
    distinct = sorted(set(captions))
    vectors = torch.cat([text.encode_prompts(distinct[i : i + 256]) for i in range(0, len(distinct), 256)])
    return vectors[[distinct.index(each) for each in captions]]


def _whitening(vectors: Tensor) -> Tensor:
    """Drops what all captions share, which guidance would multiply, and evens out what tells them apart."""
    shared = functional.normalize(vectors.mean(0), dim=0)
    _, sizes, directions = torch.linalg.svd(vectors - (vectors @ shared)[:, None] * shared, full_matrices=False)
    # Only halfway, since the weakest directions are mere wording.
    return (directions * (len(vectors) / (sizes * sizes[COMPONENTS // 3])).sqrt()[:, None])[:COMPONENTS]


def _train_reader(vectors: Tensor, labels: Sequence[Label]) -> tuple[dict[str, Tensor], Tensor]:
    """The two layers whose features tell a caption's words, and the matrix that reads its subject from them."""
    words = torch.tensor(
        [
            [it.subject == name for name in SUBJECTS]
            + [it.colour == name for name in COLOURS]
            + [it.setting == name for name in SETTINGS]
            for it in labels
        ]
    ).float()
    whitening = _whitening(vectors)
    first = torch.randn(text.HIDDEN_WIDTH, COMPONENTS) * COMPONENTS**-0.5
    second = torch.randn(text.PROMPT_WIDTH, text.HIDDEN_WIDTH) * text.HIDDEN_WIDTH**-0.5
    readout, inputs = torch.zeros(words.shape[1], text.PROMPT_WIDTH), vectors @ whitening.T
    optimizer = torch.optim.Adam([each.requires_grad_() for each in (first, second, readout)], 3e-3)
    for _ in range(READING_UPDATES):
        features = functional.silu(functional.silu(inputs @ first.T) @ second.T)
        optimizer.zero_grad()
        (features @ readout.T - words).square().sum(1).mean().backward()
        optimizer.step()
    layers = {"prompt_in.weight": first.detach() @ whitening, "prompt_out.weight": second.detach()}
    return layers, readout.detach()[: len(SUBJECTS)]


def train_prompt_path(pictures: Tensor, labels: Sequence[Label]) -> dict[str, Tensor]:
    torch.manual_seed(0)
    chance, all_rows = random.Random(0), _draw_rows(labels)
    captioned = [_as_captioned(labels[row], labels, chance) for row in all_rows]
    vectors = _embeddings([caption(label, chance) for label in captioned])
    pretrained, network = cifar10.pretrained_weights(cifar10.download()), text.Cifar10TextUNet(torch.bfloat16).eval()
    fixed, subject_readout = _train_reader(vectors, captioned)
    trained = {
        "prompt_gate.weight": torch.zeros(text.PROMPT_WIDTH, network.temb_ch),
        "prompt_gate.bias": torch.zeros(text.PROMPT_WIDTH),
    }
    for name in filter(lambda name: name.endswith("temb_proj.weight"), pretrained):
        group = fixed if name.startswith(UNPROMPTED_BLOCKS) else trained
        group[name] = torch.zeros(len(pretrained[name]), text.PROMPT_WIDTH)
    for block, directions in subject_directions(pictures, labels, pretrained).items():
        trained[f"{block}.temb_proj.weight"] = STEERING * directions.T @ subject_readout
    frozen = {name: weight.bfloat16() for name, weight in pretrained.items()}

    optimizer = torch.optim.AdamW([each.requires_grad_() for each in trained.values()], RATE, (0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / UPDATES))
    sigmas = text.sdxl_log_sigmas().exp().float()
    for step in (bar := trange(UPDATES, mininterval=30)):
        batch = slice(step * BATCH_SIZE, (step + 1) * BATCH_SIZE)
        rows, context = all_rows[batch], vectors[batch, None]
        data = torch.where(torch.rand(BATCH_SIZE, 1, 1, 1) < 0.5, pictures[rows], pictures[rows].flip(-1))
        wanted = MEDIAN_SIGMA * (SIGMA_SPREAD * torch.randn(BATCH_SIZE)).exp()
        timesteps = torch.searchsorted(sigmas, wanted).clamp(max=len(sigmas) - 1)
        sigma, noise = sigmas[timesteps].view(-1, 1, 1, 1), torch.randn_like(data)
        x = (data + sigma * noise) / (1 + sigma**2).sqrt()
        weights = text.with_prompt_path(frozen, {name: each.bfloat16() for name, each in (fixed | trained).items()})
        found = torch.func.functional_call(network, weights, (x.bfloat16(), timesteps, context.bfloat16()))
        # The error of v-prediction. That of the noise alone is tiny where the prompt matters.
        loss = ((1 + sigma**2) * (found - noise).square()).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=loss.item(), refresh=False)
    return {name: weight.detach().half() for name, weight in (fixed | trained).items()}
