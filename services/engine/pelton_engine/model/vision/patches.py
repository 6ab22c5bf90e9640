"""Cuts an image into patches, in the order in which a tower takes them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pelton_engine.core.vision.image import CHANNELS, Image
from pelton_engine.model.vision.spec import TowerSpec
from pelton_kernels.transfer import upload
from pelton_kernels.types import Ints


class Order(NamedTuple):
    """Window by window if there are windows, then block by block, then patch by patch."""

    places: Ints  # [2, patches] each one's row and column
    windows: Ints  # the patches in each
    blocks: Ints  # for each token of the prompt, which block it is


class Patches(NamedTuple):
    """Of one image."""

    pixels: Tensor  # [patches, values] normalized
    places: Tensor
    blocks: Tensor
    grid: tuple[int, int]  # rows and columns of patches
    windows: Ints


def cut_patches(tower: TowerSpec, image: Image, device: torch.device) -> Patches:
    """In float32. A fixed size may leave a margin that no patch covers."""
    size, (rows, columns) = tower.patch, tower.rules.grid(image)
    order = _order(rows, columns, tower.block, tower.windows.blocks if tower.windows else None)
    rows, columns = rows * tower.block, columns * tower.block
    mean, std = np.array([image.mean, image.std], np.float32)
    if tower.centers_pixels:
        mean, std = mean + std / 2, std / 2
    words = [order.places, order.blocks, mean.view(np.int32), std.view(np.int32)]
    places, blocks, means, stds = upload(words, device)
    whole = _upload_pixels(image, device)[: rows * size, : columns * size]
    patches = whole.view(rows, size, columns, size, CHANNELS)[places[0], :, places[1]]
    pixels = (patches - means.view(torch.float32)).div_(stds.view(torch.float32))
    return Patches(pixels.flatten(1), places, blocks, (rows, columns), order.windows)


def _upload_pixels(image: Image, device: torch.device) -> Tensor:
    staged = torch.empty(image.size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    staged.numpy()[:] = np.frombuffer(image.pixels, np.uint8)
    return staged.to(device, non_blocking=True).view(image.height, image.width, CHANNELS)


@lru_cache(maxsize=16)
def _order(rows: int, columns: int, block: int, window: int | None) -> Order:
    """For a grid of so many blocks."""
    places = np.indices((rows, columns), np.int32).reshape(2, -1)
    window = window or max(rows, columns)
    windows = places[0] // window * -(-columns // window) + places[1] // window
    order = windows.argsort(kind="stable")
    within = np.indices((block, block), np.int32).reshape(2, 1, -1)
    return Order(
        (places[:, order, None] * block + within).reshape(2, -1),
        (np.bincount(windows) * block**2).astype(np.int32),
        order.argsort().astype(np.int32),
    )
