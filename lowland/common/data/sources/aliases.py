"""The names that people give to things, as `tidy` spells them."""

import re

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
