"""Every task and method part by name, and how parts combine."""

from collections.abc import Mapping
from importlib import import_module

from lowland.catalog import BUILT_IN_PARTS, is_class_of
from lowland.common.part import STACKING, Part
from lowland.common.recipe import Task
from lowland.common.utils.errors import InputError, suggest
from lowland.domaingen.protocol import DOMAINGEN
from lowland.ssl.protocol import SSL


def _imported(name: str) -> type[Part]:
    module = import_module(f"lowland.{BUILT_IN_PARTS[name].module}")
    return next(value for key, value in vars(module).items() if is_class_of(name, key))


TASKS: dict[str, Task] = {"ssl": SSL, "domaingen": DOMAINGEN}
PARTS = {name: _imported(name) for name in BUILT_IN_PARTS}
USUAL_OBJECTIVES = {PARTS["flatmatch"]: "freematch", PARTS["debiaspl"]: "fixmatch"}
"""What these parts imply in place of `erm`, so that each alone is its paper's method."""
IMPLIED = {"erm", "sam", *USUAL_OBJECTIVES.values()}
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
    kinds = {classes[name].kind for name in named}
    if "objective" not in kinds:
        usual = (objective for part, objective in USUAL_OBJECTIVES.items() if part in map(classes.get, named))
        named.append(next(usual, "erm"))
    if "rule" not in kinds and PARTS["sft"] in (classes[name] for name in named):
        named.append("sam")
    return [name for name in classes if name in named]


def spelling(parts: Mapping[str, type[Part]]) -> str:
    """The one name of the method that has these parts. `erm+coral` is `coral`, as DomainBed calls it."""
    implied = any(part.kind == "auxiliary" for part in parts.values()) and not USUAL_OBJECTIVES.keys() & parts.values()
    return "+".join(name for name in parts if not (implied and name == "erm"))
