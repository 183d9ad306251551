"""Has the next update's batches ready before it asks for them."""

from ..contract import Batch, Batches


class ReadAhead:
    """Reads while the device works through an update's queued kernels. SQLite would refuse a second thread."""

    def __init__(self, read: Batches, count: int) -> None:
        self._read, self._count = read, count
        self._ready: dict[int, Batch] = {}
        self._asked: set[int] = set()

    def __call__(self, number: int) -> Batch:
        self._asked.add(number)
        if number not in self._ready:
            self._ready[number] = self._read(number)
        return self._ready[number]

    def advance(self) -> None:
        """Rollouts and real latents each go through the batches in order, so each needs the one after its last."""
        if self._asked:
            following = {number + 1 for number in self._asked if number + 1 < self._count}
            # Rollouts ask only now and then, so their next batch may have to wait.
            waiting = sorted(self._ready.keys() - self._asked)[-1:]
            self._ready = {number: self._ready.get(number) or self._read(number) for number in {*following, *waiting}}
            self._asked = set()
