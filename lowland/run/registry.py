"""Every task and part by name, with those that a recipe adds as `parts: {name: module:Class}`, and how they combine."""

import re
from collections.abc import Callable, Container, Mapping
from importlib import import_module
from traceback import extract_tb
from typing import Any

from pydantic import ConfigDict

from lowland.common.methods.kinds import Averaging, Refiner, Regularizer, Rule
from lowland.common.objective import LogitAdjustment, Loss
from lowland.common.part import KINDS, STACKING, Part
from lowland.common.trainer import Trainer
from lowland.domaingen.trainer import DomainBedTrainer
from lowland.run.catalog import BUILT_IN_PARTS, is_class_of
from lowland.ssl.trainer import FixMatchTrainer
from lowland.utils.messages import InputError, suggest
from lowland.utils.user_code import import_reference, is_reference


def _built_in(name: str) -> type[Part]:
    module = import_module(f"lowland.{BUILT_IN_PARTS[name].module}")
    return next(value for key, value in vars(module).items() if is_class_of(name, key))


TASKS: dict[str, type[Trainer]] = {"ssl": FixMatchTrainer, "domaingen": DomainBedTrainer}
PARTS = {name: _built_in(name) for name in BUILT_IN_PARTS}
IMPLIED = {"erm", *(part.implies for part in PARTS.values() if part.implies)}
"""The parts that a method may have without naming them."""


def parts_of(method: str, classes: Mapping[str, type[Part]] = PARTS) -> list[str]:
    """The parts that `method` names and those that it implies, in the order of `classes`."""
    named: list[str] = []
    for name in (name.strip() for name in method.split("+")):
        if name not in classes:
            own = "For one of your own, add parts.NAME=module:Class."
            raise InputError(f"Unknown method part '{name}'. {suggest(name, classes)} {own}")
        kind = classes[name].kind
        if name in named:
            raise InputError(f"'{method}' names {name} twice. Drop one.")
        if kind not in STACKING and (rivals := [other for other in named if classes[other].kind == kind]):
            raise InputError(f"A method has one {kind}, but '{method}' names {rivals[0]} and {name}. Drop one.")
        named.append(name)
    for implied in (*filter(None, (_implied_by(classes[name]) for name in named)), "erm"):
        if classes[implied].kind not in {classes[name].kind for name in named}:
            named.append(implied)
    return [name for name in classes if name in named]


def spelling(parts: Mapping[str, type[Part]]) -> str:
    """The one name of the method that has these parts. `erm+coral` is `coral`, as DomainBed calls it."""
    kinds = {PARTS[name].kind for name in map(_implied_by, parts.values()) if name}
    implied = any(part.kind == "auxiliary" for part in parts.values()) and "objective" not in kinds
    return "+".join(name for name in parts if not (implied and name == "erm"))


def _implied_by(part: type[Part]) -> str | None:
    return vars(part).get("implies")


# They are a file's own keys, or a result's rules of selection. Any other part gives way to a user's of its name.
TAKEN_NAMES = {"base", "format", "last", *IMPLIED, *(task.selection for task in TASKS.values())}
METHODS: dict[str, Callable[..., Any]] = {
    "objective": Loss.goal,
    "auxiliary": Loss.goal,
    "adjustment": LogitAdjustment.shifts,
    "rule": Rule.gradient,
    "regularizer": Regularizer.penalty,
    "refiner": Refiner.start,
    "averaging": Averaging.start,
}
"""What a part of each kind must write."""


class UnimportedPart(Part):
    """Stands for a user's part, of any kind, where its code is not to run. Its section is plain data."""

    model_config = ConfigDict(extra="allow")
    kind = "auxiliary"


def user_parts(listed: Any, keys: Container[str], import_parts: bool) -> dict[str, type[Part]]:
    """Returns their classes, in the order of their names. `keys` are the recipe's own."""
    if not isinstance(listed, dict):
        raise InputError(f"parts must give each part a name, as in parts.mine=my_parts:Mine, but is {listed!r:.80}.")
    for name, reference in listed.items():
        if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
            raise InputError(f"parts: '{name}' must start with a letter, and go on with letters, digits, - or _.")
        if name.lower() in TAKEN_NAMES or name in keys:
            raise InputError(f"parts: Lowland uses the name '{name}' itself. Choose another, such as my-{name}.")
        if not isinstance(reference, str) or not is_reference(reference):
            raise InputError(
                f"parts.{name} must be module:Class, as in my_parts:Mine for my_parts.py, but is {reference!r:.80}."
            )
    return {name: _imported(name, listed[name]) if import_parts else UnimportedPart for name in sorted(listed)}


def _imported(name: str, reference: str) -> type[Part]:
    try:
        found = import_reference(reference)
    except Exception as error:  # a user's module may raise anything
        inside = [frame for frame in extract_tb(error.__traceback__) if frame.name == "<module>"]
        advice = "It must name a class in a module that is installed or in the working directory."
        if inside or isinstance(error, SyntaxError):
            advice = f"See {inside[0].filename}, line {inside[0].lineno}." if inside else "Mend that line."
        raise InputError(
            f"Cannot import parts.{name}={reference} ({type(error).__name__}: {error}). {advice}"
        ) from error
    if not (isinstance(found, type) and issubclass(found, Part) and getattr(found, "kind", None) in KINDS):
        raise InputError(
            f"parts.{name}={reference} must be a subclass of Objective, AuxiliaryLoss, LogitAdjustment, Rule, "
            "Regularizer, Refiner or Averaging."
        )
    if getattr(found, METHODS[found.kind].__name__) is METHODS[found.kind]:
        raise InputError(f"{reference} must have a method named {METHODS[found.kind].__name__}.")
    if fields := [field for field in found.model_fields if field in Part.__class_vars__ | vars(Part).keys()]:
        raise InputError(
            f"{reference} makes {fields[0]} a setting by giving it a type, but every part has that name. "
            f"Write `{fields[0]} = ...` alone, or rename the setting."
        )
    return found
