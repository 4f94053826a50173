import random

from torch.utils.data import Sampler


def indices_of(batches, which):
    return [int(index) for batch in batches for source, index in batch if source == which]


class Endless(Sampler):
    def __iter__(self):
        while True:
            yield random.randrange(1000)
