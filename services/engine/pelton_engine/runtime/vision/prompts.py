"""Finds a step's rows that belong to images, and the positions and keys that those have."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pelton_engine.core.plan import Admission
from pelton_engine.core.request import Request
from pelton_engine.core.vision.image import Image, images_between
from pelton_engine.core.vision.tower import FeatureKey
from pelton_engine.model.step import FULL, WINDOWS
from pelton_engine.model.vision.spec import Mutual, TowerSpec
from pelton_engine.runtime.cache.store import Rows
from pelton_kernels.types import Ints

_MUTUAL_GROUPS = {Mutual.EVERYWHERE: (FULL, WINDOWS), Mutual.IN_WINDOWS: (WINDOWS,)}


class ImageRun(NamedTuple):
    """Consecutive tokens of one image, in one span."""

    key: FeatureKey
    tokens: slice  # of the image's
    indices: Ints  # among the step's rows
    last_key: int  # the position of the image's last token
    axes: Ints  # [tokens, 3] their positions on each axis of RoPE


class PromptImages:
    """With RoPE on three axes, an image takes as many positions as its longer side has tokens.

    So all later text is shifted back from its place in the cache.
    """

    def __init__(self, tower: TowerSpec, slots: int, first_spare_line: int) -> None:
        """An image's rows take the cos/sin cache's spare lines, in order."""
        self._tower, self._rules, self._first_spare_line = tower, tower.rules, first_spare_line
        self._requests: dict[int, Request] = {}
        self._ends = np.zeros(slots, np.int32)  # of each slot's last image
        self._shifts = np.zeros(slots, np.int32)  # after that

    def admit(self, admission: Admission) -> None:
        slot, images = admission.slot, admission.request.images
        self._ends[slot] = images[-1].end if images else 0
        self._shifts[slot] = sum(map(self._shift, images))
        if images:
            self._requests[slot] = admission.request
        else:
            self._requests.pop(slot, None)

    def place(self, rows: Rows) -> tuple[Rows, Sequence[ImageRun]]:
        if not self._requests:
            return rows, ()
        slots, starts, lengths = rows.spans
        lines, runs = rows.positions + self._shifts[rows.slots], list[ImageRun]()
        for span in np.flatnonzero(starts < self._ends[slots]):
            request, first = self._requests[slots[span]], int(lengths[:span].sum())
            positions = range(starts[span], starts[span] + lengths[span])
            own = lines[first : first + len(positions)]
            for image in images_between(request.images, positions.start, len(request.prompt_ids)):
                own[: image.end - positions.start] -= self._shift(image)  # it has yet to end
            for image in images_between(request.images, positions.start, positions.stop):
                runs.append(self._run(request, image, positions, first, lines))
        if not (runs := [run for run in runs if len(run.indices)]):
            return rows._replace(rope_lines=lines), ()
        indices = np.concatenate([run.indices for run in runs])
        if self._tower.rope_axes:
            lines[indices] = self._first_spare_line + np.arange(len(indices))
        if self._tower.mutual:
            last_keys = rows.positions.copy()
            for run in runs:
                last_keys[run.indices] = run.last_key
            rows = rows._replace(
                last_keys=dict.fromkeys(_MUTUAL_GROUPS[self._tower.mutual], last_keys)
            )
        return rows._replace(rope_lines=lines), runs

    def _shift(self, image: Image) -> int:
        return max(self._rules.grid(image)) - image.length if self._tower.rope_axes else 0

    def _run(
        self, request: Request, image: Image, positions: range, first_row: int, lines: Ints
    ) -> ImageRun:
        columns = self._rules.grid(image)[1]
        first, end = max(positions.start, image.start), min(positions.stop, image.end)
        offsets = np.arange(first - image.start, end - image.start, dtype=np.int32)
        down, across = np.divmod(offsets, columns + self._rules.has_breaks)
        offsets, down, across = (each[across < columns] for each in (offsets, down, across))
        indices = offsets + (first_row + image.start - positions.start)
        first_token = int(down[0] * columns + across[0]) if len(offsets) else 0
        return ImageRun(
            (request.cache_salt, image.key),
            slice(first_token, first_token + len(offsets)),
            indices,
            image.end - 1,
            (lines[indices] - offsets)[:, None] + np.column_stack([0 * down, down, across]),
        )
