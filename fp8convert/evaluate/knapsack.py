"""Give each group one of its options, for the least KL within a size."""

from collections.abc import Mapping, Sequence
from math import gcd
from typing import NamedTuple

import numpy as np

# Sizes are rounded up to a step, so 500 groups leave under 1% of the room unused.
_STEPS = 1 << 16


class Offer(NamedTuple):
    size: int  # above that of the group's smallest option, so one of them has 0
    kl: float


def least_kl(offers: Mapping[str, Sequence[Offer]], room: int) -> dict[str, int]:
    """Return the index of each group's option. Of two that are as good, it is the earlier."""
    step = max(gcd(*(offer.size for own in offers.values() for offer in own)), room // _STEPS, 1)
    least = np.zeros(room // step + 1)  # of the groups so far, within each number of steps
    steps = {key: [-(-offer.size // step) for offer in own] for key, own in offers.items()}
    best = {}
    for key, own in offers.items():
        totals = np.full((len(own), len(least)), np.inf)
        for total, taken, offer in zip(totals, steps[key], own, strict=True):
            total[taken:] = least[: len(total[taken:])] + offer.kl
        best[key], least = totals.argmin(0).astype(np.uint8), totals.min(0)
    left, chosen = len(least) - 1, {}
    for key in reversed(best):
        chosen[key] = int(best[key][left])
        left -= steps[key][chosen[key]]
    return {key: chosen[key] for key in offers}
