"""Random penalties, biases and masks, for the tests of each device's sampler."""

import numpy as np
import torch

from pelton_engine.grammar.bitmasks import Bitmasks, Stamp
from pelton_kernels.types import LogitsProcessors

HISTORY, BIASES = 300, 40


def add_processors(rows, vocab_size, device="cpu"):
    """Turns a mix of them on in `rows`, whose slots are distinct. One mask in five is late."""
    random, count = np.random.default_rng(1), len(rows)
    rows["position"] = random.integers(1, HISTORY, count)
    rows["prompt_tokens"] = random.integers(1, rows["position"] + 1)
    rows["has_penalties"], rows["has_mask"] = random.integers(2, size=(2, count))
    rows["repetition_penalty"] = random.choice([1, 0.5, 1.7], count)
    rows["presence_penalty"], rows["frequency_penalty"] = random.choice([0, -2, 0.7], (2, count))
    rows["biases"] = random.choice([0, 0, min(BIASES, vocab_size)], count)
    rows["mask_row"], rows["mask_placing"] = random.permutation(count), range(count)

    bitmasks = Bitmasks(count, vocab_size)
    for index, row in enumerate(rows):
        stamp = [row["mask_placing"], row["position"]]
        stamp[index % 2] += index % 5 == 4
        bitmasks.post(row["mask_row"], Stamp(*stamp), random.bytes(bitmasks.masks[0].nbytes))
    # A few tokens recur. The last is past the tokenizer's, as a prompt's may be.
    pool = np.append(random.integers(vocab_size, size=60), vocab_size)
    biases = np.zeros((count, BIASES, 2), np.int32)
    for own in biases:
        own[:vocab_size, 0] = random.permutation(vocab_size)[:BIASES]
        own[:, 1] = random.choice([-np.inf, -3, 4, 7], BIASES).astype(np.float32).view(np.int32)
    histories = random.choice(pool, (count, HISTORY)).astype(np.int32)
    on_device = (torch.from_numpy(each).to(device) for each in (histories, biases))
    return bitmasks, LogitsProcessors(*on_device, *host_tensors(bitmasks))


def host_tensors(bitmasks):
    return torch.from_numpy(bitmasks.stamps), torch.from_numpy(bitmasks.masks)
