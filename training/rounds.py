"""A run's rounds. Each is as long as all before it, so the first adapter comes early and none of the work is lost."""

FIRST_ROUND = 160


def next_doubling(step: int) -> int:
    return FIRST_ROUND << (step // FIRST_ROUND).bit_length()


def round_end(step: int, steps: int) -> int:
    """Of the round that holds update `step` in a run of `steps`. A short remainder joins the round before it."""
    end = next_doubling(step)
    return end if 3 * end <= 2 * steps else steps
