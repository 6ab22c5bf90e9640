"""The device's side of the layers that keep every page."""

from pelton_engine.core.plan import StepPlan
from pelton_engine.model.spec import ModelSpec
from pelton_engine.model.step import FULL
from pelton_engine.runtime.cache.cascade import SHORTEST_SHARED, group_by_prefix
from pelton_engine.runtime.cache.paged_store import PagedStore
from pelton_engine.runtime.cache.store import Limits, Rows, full_layers
from pelton_kernels.transfer import overwrite


class FullStore(PagedStore):
    """A step enters the pages that it writes in the device's tables itself.

    So only pages that come from the prefix cache are uploaded.
    """

    name = FULL

    def __init__(self, spec: ModelSpec, limits: Limits) -> None:
        super().__init__(full_layers(spec, limits), spec.attention, limits)
        self._lengths = [0] * limits.slots

    def begin(self, plan: StepPlan, rows: Rows) -> None:
        for admission in plan.admissions:
            self._lengths[admission.slot] = 0
            if self.prefixes:
                self.prefixes.groups[admission.slot] = admission.slot
                self.prefixes.keys[admission.slot] = 0
        has_new_sharer = False
        for slot, start, _, new_pages, _ in plan.spans:
            if new_pages:
                held = self._lengths[slot]
                self._lengths[slot] = held + len(new_pages)
                self._pages[slot, held : held + len(new_pages)] = new_pages
                if start and not held:
                    overwrite(self._tables[slot], [self._pages[slot, : len(new_pages)]])
                    has_new_sharer |= start >= SHORTEST_SHARED
        if has_new_sharer:  # groups stay right as their members end
            self.prefixes = group_by_prefix(self._pages, rows.spans.slots, rows.spans.starts)
