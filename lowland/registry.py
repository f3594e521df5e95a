"""Every trainer and method part by name, and how parts combine."""

from lowland.common.methods.iam import Iam
from lowland.common.methods.kinds import Rule
from lowland.common.methods.method import Method
from lowland.common.methods.rules.asam import Asam
from lowland.common.methods.rules.fishersam import FisherSam
from lowland.common.methods.rules.iam_s import IamS
from lowland.common.methods.rules.ivon import Ivon
from lowland.common.methods.rules.sagm import Sagm
from lowland.common.methods.rules.sam import Sam
from lowland.common.methods.rules.sde import Sde
from lowland.common.methods.rules.vgd import Vgd
from lowland.common.methods.sft import Sft
from lowland.common.methods.swad import Swad
from lowland.common.objective import Erm, Objective
from lowland.common.settings import Part
from lowland.common.training.trainer import Trainer
from lowland.common.utils.errors import InputError, suggest
from lowland.domaingen.objectives.coral import Coral
from lowland.domaingen.objectives.groupdro import GroupDro
from lowland.domaingen.objectives.irm import Irm
from lowland.domaingen.objectives.mixup import Mixup
from lowland.domaingen.objectives.mmd import Mmd
from lowland.domaingen.objectives.vrex import Vrex
from lowland.domaingen.trainer import DomainTrainer
from lowland.ssl.fixmatch import FixMatch
from lowland.ssl.flexmatch import FlexMatch
from lowland.ssl.freematch import FreeMatch
from lowland.ssl.simclr import SimClr
from lowland.ssl.softmatch import SoftMatch
from lowland.ssl.trainer import SslTrainer

TRAINERS: dict[str, type[Trainer]] = {"ssl": SslTrainer, "domaingen": DomainTrainer}

PARTS: dict[str, type[Part]] = {
    "erm": Erm,
    "fixmatch": FixMatch,
    "flexmatch": FlexMatch,
    "freematch": FreeMatch,
    "softmatch": SoftMatch,
    "simclr": SimClr,
    "coral": Coral,
    "mmd": Mmd,
    "groupdro": GroupDro,
    "irm": Irm,
    "vrex": Vrex,
    "mixup": Mixup,
    "sam": Sam,
    "asam": Asam,
    "fishersam": FisherSam,
    "sagm": Sagm,
    "iam-s": IamS,
    "vgd": Vgd,
    "ivon": Ivon,
    "sde": Sde,
    "iam": Iam,
    "sft": Sft,
    "swad": Swad,
}

# A method has at most one part of each kind. The names are the fields of `Method`.
KINDS: dict[str, type[Part]] = {
    "objective": Objective,
    "rule": Rule,
    "regularizer": Iam,
    "refiner": Sft,
    "averaging": Swad,
}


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
    return Method(**{kind_of(name): part for name, part in parts.items()})  # type: ignore[arg-type]
