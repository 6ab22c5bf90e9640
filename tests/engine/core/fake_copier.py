"""Copies a fake runner's units a few at a time, whenever it likes, as a slow thread would."""

import random
from copy import copy as copy_of
from dataclasses import dataclass, field, replace
from itertools import takewhile

from pelton_engine.core.copies import DISK, HOST, Action, Copied, Copy, TierSizes


@dataclass
class Job:
    copy: Copy
    intact: set
    done: list = field(default_factory=list)


class FakeCopier:
    def __init__(self, memories, seed=0, pace=1.0, damage=0.0, files=None):
        """`pace` is the chance that a lane moves one more unit. `damage`: that a file is lost."""
        self.memories, self.rng, self.pace, self.damage = (
            memories,
            random.Random(seed),
            pace,
            damage,
        )
        self.tiers = {HOST: {}, DISK: {} if files is None else files}
        self.lanes, self.stuck = {}, set()

    def start(self, copies):
        for job in (job for lane in self.lanes.values() for job in lane):
            job.intact.difference_update(copies.withdrawn[job.copy.kind])
        for copy in copies.started:
            self.lanes.setdefault((copy.tier, copy.action), []).append(Job(copy, set(copy.units)))
        self.work()

    def finished(self, timeout):
        self.work()
        finished = []
        for lane in self.lanes.values():
            while lane and len(lane[0].done) == len(lane[0].copy.places):
                job = lane.pop(0)
                finished.append(Copied(job.copy.number, job.done))
        return finished

    def work(self):
        for (tier, _), lane in self.lanes.items():
            waiting = (job for job in lane for _ in job.copy.places[len(job.done) :])
            for job in takewhile(lambda _: self.rng.random() < self.pace, waiting):
                if tier in self.stuck:
                    break
                job.done.append(self.move(job, len(job.done)))

    def move(self, job, index):
        copy, kept = job.copy, self.tiers[job.copy.tier]
        place, memory = (copy.kind, copy.places[index]), self.memories[copy.kind]
        if copy.tier == DISK and self.rng.random() < self.damage:
            kept.pop(place, None)
        if copy.action is Action.FIND:
            return place in kept
        if (unit := copy.units[index]) not in job.intact:
            return False
        if copy.action is Action.STORE:
            kept[place] = copy_of(memory[unit])
        else:
            memory[unit] = copy_of(kept.get(place, [None] * 16))
        return place in kept


def add_tiers(runner, host_units=0, disk=False, **behaviour):
    kinds = len(runner.memories)
    sizes = TierSizes([1] * kinds, [host_units] * kinds if host_units else (), int(disk))
    runner.capacity = replace(runner.capacity, tiers=sizes)
    runner.copier = FakeCopier(runner.memories, **behaviour)
