"""The names that people give to columns, splits and classes, and those that may not mean what they say."""

import json
import re
import shlex
import unicodedata
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from lowland.data.sources.base import Categories
from lowland.utils.messages import InputError, note, some, warn

COLUMNS = {
    "image": ("path", "image", "img", "file", "filename", "file_name", "filepath", "file_path", "image_path"),
    "label": ("label", "fine_label", "labels", "class", "category"),
    "domain": ("domain",),
    "split": ("split",),
}
"""The first name of each wins. Among the others, only one may be present."""
_RARER_LABELS = ("class_name", "label_name", "choice", "diagnosis", "dx", "breed", "species", "class_id", "category_id")
RARER_COLUMNS = {
    "image": ("img_path", "image_name", "img_name", "fname", "image_id", "img_id", "imageid", "id_code", "name", "id"),
    "label": (*_RARER_LABELS, "target"),
}
"""Where a table has none of those, the first of these that it has."""
OTHER_LABELS = re.compile(r"(?:(?:corrected|fixed|new|true|final|revised)_?)?(?:label|class)(?:_?v?\d|_new|_fixed)?")
SUGGESTION_COLUMNS = ("predicted", "confidence")
"""What `suggest` prints beside each path."""
PICKED, AT_RANDOM, BY_THE_MODEL = "picked", "at random", "by the model"
"""The column in which `label` says how each image came up, and its values."""
SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage")
SPLIT_FLAGS = re.compile(
    r"(?:(?:is|for|in)[-_.]?)?(train|training|test|testing|holdout)(?:_img|_image)?|is[-_.]?(val|valid|validation)"
)
TRUTHS = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True)
TRUTHS |= dict.fromkeys(("0", "0.0", "false", "f", "no", "n", ""), False)

PLAIN_SPLITS = {name: name for name in ("train", "val", "test", "unlabeled")} | {"valid": "val", "validation": "val"}
"""The names that no class has."""
SPLITS = PLAIN_SPLITS | {"training": "train", "trn": "train", "trainval": "train", "unlabelled": "unlabeled"}
SPLITS |= {"dev": "val", "eval": "val", "crossval": "val", "publictest": "val"}
SPLITS |= {"testing": "test", "tst": "test", "holdout": "test", "privatetest": "test"}

NO_VALUE = ("nan", "NaN", "NAN", "<NA>", "#N/A")
"""What pandas, NumPy and spreadsheets write where there is none."""
NO_LABEL = re.compile(
    r"(un|not?|non|without|needs?|missing|to(be)?)(label(s|l?ed|l?ing)?|annotat(e|ed|ions?)|tag(s|ged)?)|noclass|"
    r"un(classified|sorted|categori[sz]ed|assigned|reviewed)|to(do|sort|classify|review)|tbd|unk|notassigned"
)
"""Of a name's letters alone, in lower case."""
MAYBE_NO_LABEL = {"na", "n/a", "n.a.", "none", "null", "nil", "undefined", "unknown", "missing", "pending", "skip"}
MAYBE_NO_LABEL |= {"skipped", "(blank)", "\\n", "?", "??", "???", "-", "--"}
IMAGE_FOLDERS = ("images", "imgs", "img", "jpegimages")
"""A level of folders that says nothing."""
LABEL_FILES = re.compile(r"metadata|label|annotation|_classes")


def tidy(name: str) -> str:
    return "_".join(name.casefold().split())


def split_named(name: str) -> str | None:
    """Returns the split that a name such as `val`, `Test Data` or `train2017` stands for."""
    return SPLITS.get(re.sub(r"^seg_|[-_]?(set|data|images|imgs|\d{4})$", "", tidy(name)))


def require_one_spelling(names: list[str], kind: str) -> None:
    """Single letters are told apart by their case, as in handwriting."""
    alike = defaultdict(list)
    for name in names:
        if len(name) > 1 or not name.isalpha() or kind != "class":
            alike[re.sub(r"^(\d+)\.0$", r"\1", _spelling(name))].append(f"'{name}'")
    if twins := next((spellings for spellings in alike.values() if len(spellings) > 1), None):
        raise InputError(
            f"{' and '.join(twins)} look like one {kind} in several spellings. "
            "Write them alike or, if they do differ, give them names that differ more."
        )


def warn_of_odd_classes(classes: list[str]) -> None:
    known = set(classes)

    def is_several(name: str) -> bool:
        pieces = [[part.strip(" '\"") for part in re.split(by, name.strip("[]()"))] for by in ("[|;,+]", " ")]
        listed = "|" in name or re.search(r"\[.*,.*\]", name)
        return bool(listed) or any(len(parts) > 1 and known.issuperset(parts) for parts in pieces)

    if several := [f"'{name}'" for name in classes if is_several(name)]:
        warn(f"An image has one class, so each of {some(several, 3)} counts as a class of its own, and not as several.")


def without_no_label(labels: Categories, words: Literal["auto"] | list[str]) -> Categories:
    """Takes the label from each image whose label says that it has none. `words` is `data.no_label`."""
    if words != "auto":
        blank = [name for name in labels.names if tidy(name) in map(tidy, words)]
    else:
        blank = [name for name in labels.names if NO_LABEL.fullmatch(re.sub(r"[\W_]", "", name).lower())]
        doubtful = [name for name in labels.names if tidy(name) in MAYBE_NO_LABEL]
        # Beside `crooked_label`, `no_label` is a bottle that has none.
        others = " ".join(name for name in labels.names if name not in blank).lower()
        doubtful += [
            name for name in blank if any(word in name.lower() and word in others for word in ("label", "tag"))
        ]
        if doubtful:
            raise InputError(
                f"'{doubtful[0]}' could be a class, or mean that an image has no label. For a class, set "
                f"data.no_label=[]. For no label, set {shlex.quote(f'data.no_label={json.dumps(doubtful)}')}."
            )
        if blank:
            note(f"Taking '{blank[0]}' to mean no label. If it is a class, set data.no_label=[].")
    kept = [name for name in labels.names if name not in blank]
    return Categories(labels.numbered_as(kept), kept) if blank else labels


def spelled_as(labels: Categories, classes: list[str]) -> Categories:
    """A name that is no class may stand for the one class of its value: `1.0` for `1`, or `Cat` for `cat`."""
    known, by_value = set(classes), defaultdict(list)
    for name in classes:
        by_value[_value(name)].append(name)
    alike = {name: by_value[_value(name)] for name in labels.names if name not in known}
    return replace(labels, names=[alike[name][0] if len(alike.get(name, ())) == 1 else name for name in labels.names])


def _value(name: str) -> float | str:
    with suppress(ValueError):
        return float(name)
    return _spelling(name)


def _spelling(name: str) -> str:
    """Returns a name without what a keyboard, a paste or a slip may add: case, width, unseen marks, a full stop."""
    letters = "".join(each for each in unicodedata.normalize("NFKC", name) if unicodedata.category(each) != "Cf")
    return re.sub(r"(?<=[^\W\d])-(?=[^\W\d])", "_", tidy(letters.strip(" .,;:'\"`。、") or letters))
