"""Where the bundled recipes and the built-in parts lie. It imports none of them, so listing them needs no torch."""

from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a checkout beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


def bundled() -> dict[str, Path]:
    return dict(sorted((f"{path.parent.name}/{path.stem}", path) for path in CONFIGS.glob("*/*.yaml")))


class Entry(NamedTuple):
    kind: str
    module: str
    """Within the package."""


def _parts(kind: str, package: str, names: str) -> dict[str, Entry]:
    return {name: Entry(kind, f"{package}.{name.replace('-', '_')}") for name in names.split()}


BUILT_IN_PARTS = {
    "erm": Entry("objective", "common.objective"),
    **_parts("objective", "ssl", "fixmatch flexmatch freematch softmatch pseudolabel meanteacher uda mixmatch"),
    **_parts("objective", "ssl", "remixmatch adamatch simmatch finessl simclr"),
    **_parts("objective", "domaingen.objectives", "rsc eqrm"),
    **_parts("auxiliary", "domaingen.objectives", "coral mmd"),
    **_parts("objective", "domaingen.objectives", "groupdro"),
    **_parts("auxiliary", "domaingen.objectives", "irm vrex"),
    **_parts("objective", "domaingen.objectives", "mixup andmask"),
    **_parts("auxiliary", "ssl", "vat"),
    **_parts("auxiliary", "domaingen.objectives", "miro dann cdann fishr selfreg"),
    **_parts("adjustment", "common.methods", "logitadjust"),
    **_parts("adjustment", "ssl", "debiaspl"),
    **_parts("rule", "common.methods.rules", "sam asam fishersam sagm gsam gam fad looksam flatmatch iam-s"),
    **_parts("rule", "common.methods.rules", "vgd ivon sde"),
    **_parts("regularizer", "common.methods", "iam"),
    **_parts("refiner", "common.methods", "sft"),
    **_parts("averaging", "common.methods", "swad sma wiseft"),
}
"""In the order in which a method's name lists them, and their losses add up."""


def is_class_of(part: str, name: str) -> bool:
    """Whether a class has a part's name, as `IamS` has that of `iam-s`."""
    return name.lower() == part.replace("-", "")
