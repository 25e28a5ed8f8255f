import random
from itertools import product

import pytest

from fp8convert.evaluate.knapsack import Offer, least_kl


@pytest.mark.parametrize("seed", range(20))
def test_no_other_choice_within_the_room_has_less_kl(seed):
    draw = random.Random(seed)
    offers = {
        key: [Offer(size, draw.random() / (1 + size)) for size in (0, *draw.sample(range(60), 2))]
        for key in "abcdef"
    }
    room = draw.randrange(200)
    chosen = [offers[key][index] for key, index in least_kl(offers, room).items()]
    fitting = (each for each in product(*offers.values()) if sum(o.size for o in each) <= room)
    assert sum(offer.size for offer in chosen) <= room
    assert sum(o.kl for o in chosen) == pytest.approx(min(sum(o.kl for o in e) for e in fitting))


def test_sizes_without_a_common_divisor_stay_within_a_large_room():
    draw = random.Random(0)
    offers = {str(key): [Offer(0, 1), Offer(draw.randrange(10**9), 0)] for key in range(300)}
    chosen = least_kl(offers, room := 40 * 10**9)
    assert 0.97 * room < sum(offers[key][index].size for key, index in chosen.items()) <= room
