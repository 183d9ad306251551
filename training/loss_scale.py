"""Loss scaling for fp16, in which small gradients would round to zero (Micikevicius et al., arXiv 1710.03740).

Torch's GradScaler drops an update that overflows. Here every draw follows from the step, so it is made again.
"""

FIRST, LEAST, MOST = 2.0**16, 1.0, 2.0**24
RAISE_EVERY = 200


class LossScale:
    def __init__(self, is_needed: bool) -> None:
        self.is_needed, self.value = is_needed, FIRST if is_needed else 1.0

    def lower(self) -> bool:
        """False if the scale cannot be what made a gradient overflow."""
        if self.value <= LEAST:
            return False
        self.value /= 2
        return True

    def after_update(self, step: int) -> None:
        """Gradients shrink as the student learns, so a higher scale is tried now and then."""
        if self.is_needed and step % RAISE_EVERY == 0:
            self.value = min(MOST, 2 * self.value)
