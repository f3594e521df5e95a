"""DomainBed's random search, over the ranges that stand beside the settings."""

from collections.abc import Container
from random import Random
from typing import Any

from lowland.common.part import LatePart
from lowland.common.recipe import Recipe
from lowland.common.settings import Range
from lowland.common.utils.randomness import seed_for
from lowland.common.utils.sections import flatten
from lowland.recipes.validation import leaves

STEPS_OF_THE_RANGES = 5001  # a shorter run gets the same share of itself


def draw_settings(recipe: Recipe, draw: int, pinned: Container[str]) -> dict[str, Any]:
    """Draw 0 is the recipe itself. Within a trial, all methods and domains get the same value for a key."""
    if draw == 0:
        return {}
    values = flatten(recipe.sections())
    fields = dict(leaves(type(recipe.settings)))
    for name, part in recipe.parts.items():
        fields.update(leaves(type(part), f"{name}."))
    if recipe.settings.model.is_user_code:
        del fields["model.dropout"]
    ranges = {key: rule for key, field in fields.items() for rule in field.metadata if isinstance(rule, Range)}
    ranges |= {key: rule for key, rule in recipe.settings.search_ranges().items() if key in fields}
    drawn = {
        key: rule.draw(Random(seed_for(recipe.settings.seed, draw, key)), values[key])
        for key, rule in ranges.items()
        if key not in pinned
    }
    for name, part in recipe.parts.items():
        if isinstance(part, LatePart) and (key := f"{name}.from_step") in drawn:
            steps = recipe.settings.steps
            drawn[key] = min(int(drawn[key] * min(1, steps / STEPS_OF_THE_RANGES)), steps - 1)
    if {"iam", "iam-s"} <= recipe.parts.keys() - recipe.settings.parts.keys():  # they share one δ
        rho = drawn["iam.rho"] if {"iam.rho", "iam-s.rho"} <= drawn.keys() else values["iam.rho"]
        drawn |= {"iam.rho": rho, "iam-s.rho": rho}
    return drawn
