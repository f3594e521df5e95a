"""Every trainer and method part by name, and how parts combine."""

from lowland.common.errors import InputError, suggest
from lowland.common.inconsistency import WorstOffset
from lowland.common.method import Method
from lowland.common.objective import Erm, Objective
from lowland.common.refiner import Sft
from lowland.common.regularizer import Iam
from lowland.common.rules import Rule
from lowland.common.rules.iam_s import IamS
from lowland.common.rules.sam import Sam
from lowland.common.settings import Part
from lowland.common.trainer import Trainer
from lowland.domaingen.trainer import DomainTrainer
from lowland.ssl.fixmatch import FixMatch
from lowland.ssl.trainer import SslTrainer

TRAINERS: dict[str, type[Trainer]] = {"ssl": SslTrainer, "domaingen": DomainTrainer}

PARTS: dict[str, type[Part]] = {
    "erm": Erm,
    "fixmatch": FixMatch,
    "sam": Sam,
    "iam-s": IamS,
    "iam": Iam,
    "sft": Sft,
}

# A method has at most one part of each kind. The names are the fields of `Method`.
KINDS: dict[str, type[Part]] = {"objective": Objective, "rule": Rule, "regularizer": Iam, "refiner": Sft}


def kind_of(name: str) -> str:
    return next(kind for kind, base in KINDS.items() if issubclass(PARTS[name], base))


def parts_of(method: str) -> list[str]:
    """The parts that `method` names and those that it implies, in the registry's order."""
    named: dict[str, str] = {}
    for name in (name.strip() for name in method.split("+")):
        if name not in PARTS:
            raise InputError(f"Unknown method part '{name}'. {suggest(name, PARTS)}")
        kind = kind_of(name)
        if kind in named:
            raise InputError(f"A method has one {kind}, but '{method}' names {named[kind]} and {name}. Drop one.")
        named[kind] = name
    named.setdefault("objective", "erm")
    if "refiner" in named:
        named.setdefault("rule", "sam")
    return [name for name in PARTS if name in named.values()]


def combine(parts: dict[str, Part]) -> Method:
    """The method of these parts, if together they have a meaning."""
    method = Method(**{kind_of(name): part for name, part in parts.items()})  # type: ignore[arg-type]
    iam, rule = method.regularizer, method.rule
    if iam and isinstance(rule, WorstOffset) and (iam.carry or iam.search != rule.search):
        raise InputError(
            "iam and iam-s share one δ. Give both the same rho, steps, noise and subsample, and set iam.carry=false."
        )
    if method.refiner and method.refiner.train_on == "one" and method.objective.uses_unlabeled:
        raise InputError("An objective that uses unlabeled images needs every domain's batch. Set sft.train_on=all.")
    return method
