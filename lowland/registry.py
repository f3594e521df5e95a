"""Every task and method part by name, and how parts combine."""

from collections.abc import Mapping

from lowland.common.methods.iam import Iam
from lowland.common.methods.logitadjust import LogitAdjust
from lowland.common.methods.rules.asam import Asam
from lowland.common.methods.rules.fad import Fad
from lowland.common.methods.rules.fishersam import FisherSam
from lowland.common.methods.rules.flatmatch import FlatMatch
from lowland.common.methods.rules.gam import Gam
from lowland.common.methods.rules.gsam import Gsam
from lowland.common.methods.rules.iam_s import IamS
from lowland.common.methods.rules.ivon import Ivon
from lowland.common.methods.rules.looksam import LookSam
from lowland.common.methods.rules.sagm import Sagm
from lowland.common.methods.rules.sam import Sam
from lowland.common.methods.rules.sde import Sde
from lowland.common.methods.rules.vgd import Vgd
from lowland.common.methods.sft import Sft
from lowland.common.methods.sma import Sma
from lowland.common.methods.swad import Swad
from lowland.common.methods.wiseft import WiseFt
from lowland.common.objective import Erm
from lowland.common.part import STACKING, Part
from lowland.common.recipe import Task
from lowland.common.utils.errors import InputError, suggest
from lowland.domaingen.objectives.cdann import Cdann
from lowland.domaingen.objectives.coral import Coral
from lowland.domaingen.objectives.dann import Dann
from lowland.domaingen.objectives.eqrm import Eqrm
from lowland.domaingen.objectives.fishr import Fishr
from lowland.domaingen.objectives.groupdro import GroupDro
from lowland.domaingen.objectives.irm import Irm
from lowland.domaingen.objectives.miro import Miro
from lowland.domaingen.objectives.mixup import Mixup
from lowland.domaingen.objectives.mmd import Mmd
from lowland.domaingen.objectives.rsc import Rsc
from lowland.domaingen.objectives.selfreg import SelfReg
from lowland.domaingen.objectives.vrex import Vrex
from lowland.domaingen.protocol import DOMAINGEN
from lowland.ssl.adamatch import AdaMatch
from lowland.ssl.debiaspl import DebiasPl
from lowland.ssl.finessl import FineSsl
from lowland.ssl.fixmatch import FixMatch
from lowland.ssl.flexmatch import FlexMatch
from lowland.ssl.freematch import FreeMatch
from lowland.ssl.meanteacher import MeanTeacher
from lowland.ssl.mixmatch import MixMatch
from lowland.ssl.protocol import SSL
from lowland.ssl.pseudolabel import PseudoLabel
from lowland.ssl.simclr import SimClr
from lowland.ssl.simmatch import SimMatch
from lowland.ssl.softmatch import SoftMatch
from lowland.ssl.uda import Uda
from lowland.ssl.vat import Vat

TASKS: dict[str, Task] = {"ssl": SSL, "domaingen": DOMAINGEN}

PARTS: dict[str, type[Part]] = {
    "erm": Erm,
    "fixmatch": FixMatch,
    "flexmatch": FlexMatch,
    "freematch": FreeMatch,
    "softmatch": SoftMatch,
    "pseudolabel": PseudoLabel,
    "meanteacher": MeanTeacher,
    "uda": Uda,
    "mixmatch": MixMatch,
    "adamatch": AdaMatch,
    "simmatch": SimMatch,
    "finessl": FineSsl,
    "simclr": SimClr,
    "rsc": Rsc,
    "eqrm": Eqrm,
    "coral": Coral,
    "mmd": Mmd,
    "groupdro": GroupDro,
    "irm": Irm,
    "vrex": Vrex,
    "mixup": Mixup,
    "vat": Vat,
    "miro": Miro,
    "dann": Dann,
    "cdann": Cdann,
    "fishr": Fishr,
    "selfreg": SelfReg,
    "logitadjust": LogitAdjust,
    "debiaspl": DebiasPl,
    "sam": Sam,
    "asam": Asam,
    "fishersam": FisherSam,
    "sagm": Sagm,
    "gsam": Gsam,
    "gam": Gam,
    "fad": Fad,
    "looksam": LookSam,
    "flatmatch": FlatMatch,
    "iam-s": IamS,
    "vgd": Vgd,
    "ivon": Ivon,
    "sde": Sde,
    "iam": Iam,
    "sft": Sft,
    "swad": Swad,
    "sma": Sma,
    "wiseft": WiseFt,
}
USUAL_OBJECTIVES: dict[type[Part], str] = {FlatMatch: "freematch", DebiasPl: "fixmatch"}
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
    if "rule" not in kinds and Sft in (classes[name] for name in named):
        named.append("sam")
    return [name for name in classes if name in named]


def spelling(parts: Mapping[str, type[Part]]) -> str:
    """The one name of the method that has these parts. `erm+coral` is `coral`, as DomainBed calls it."""
    implied = any(part.kind == "auxiliary" for part in parts.values()) and not USUAL_OBJECTIVES.keys() & parts.values()
    return "+".join(name for name in parts if not (implied and name == "erm"))
