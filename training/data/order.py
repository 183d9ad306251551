"""Which items make up each batch."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ...samplers.noise import Stream


class Order:
    """Shuffled epochs of single-bucket batches. A batch follows from its number, so resuming needs no state."""

    def __init__(self, buckets: Sequence[Sequence[int]], batch_size: int, seed: int) -> None:
        self.buckets, self.batch_size, self.seed = buckets, batch_size, seed
        self.per_epoch = sum(-(-len(bucket) // batch_size) for bucket in buckets)
        # Two epochs are kept, because the teacher's rollouts and the real latents read the order at different speeds.
        self._epoch = lru_cache(2)(self._shuffle)

    def items(self, draw: int) -> list[int]:
        epoch, place = divmod(draw, self.per_epoch)
        return self._epoch(epoch)[place].tolist()

    def items_read(self, draws: int) -> set[int]:
        """The items of the first `draws` draws."""
        return set(self._epoch(0)[:draws].flatten().tolist())

    def _shuffle(self, epoch: int) -> Tensor:
        stream, batches = Stream("order", self.seed, epoch), []
        for bucket in self.buckets:
            # A bucket's last batch is filled by starting the bucket again.
            places = torch.arange(-(-len(bucket) // self.batch_size) * self.batch_size) % len(bucket)
            batches.append(torch.tensor(bucket)[stream.permutation(len(bucket))[places]].view(-1, self.batch_size))
        return torch.cat(batches)[stream.permutation(self.per_epoch)]
