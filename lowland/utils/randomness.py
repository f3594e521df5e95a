"""Every random draw is a function of the run's seed and of what it is for, so there is no state to save or share."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Self

import torch

Seeder = Callable[[int, torch.device | None], AbstractContextManager[None]]


class StepSeed(int):
    """A seed that knows its path from the step's number, so that a recorded step can be seeded for any other."""

    at: Callable[[int], int]

    def __new__(cls, value: int, at: Callable[[int], int]) -> Self:
        seed = super().__new__(cls, value)
        seed.at = at
        return seed


def seed_for(*purpose: int | str) -> int:
    """A 63-bit seed that is the same on every machine, and unrelated to that of any other purpose."""
    value = int.from_bytes(hashlib.blake2b("/".join(map(str, purpose)).encode(), digest_size=8).digest()) >> 1
    parent, *rest = purpose
    return StepSeed(value, lambda step: seed_for(parent.at(step), *rest)) if isinstance(parent, StepSeed) else value


def step_seed(run_seed: int, purpose: str, step: int) -> StepSeed:
    return StepSeed(seed_for(run_seed, purpose, step), lambda step: seed_for(run_seed, purpose, step))


def seed_at(seed: int, step: int) -> int:
    return seed.at(step) if isinstance(seed, StepSeed) else seed


def seeded(seed: int, device: torch.device | None = None) -> AbstractContextManager[None]:
    """Seeds torch's generators for the CPU and `device` within the block, and puts them back after it."""
    return _seeders[-1](seed, device)


@contextmanager
def seeding_with(seeder: Seeder) -> Iterator[None]:
    """Sends each entry to `seeded` to `seeder`, from any thread, since a GPU's backward pass runs in its own."""
    _seeders.append(seeder)
    try:
        yield
    finally:
        _seeders.pop()


@contextmanager
def reseeded(seed: int, device: torch.device | None) -> Iterator[None]:
    """What `seeded` does outside a capture."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(int(seed))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


_seeders: list[Seeder] = [reseeded]
