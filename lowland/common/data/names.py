"""Class and domain names that may not mean what they say."""

import json
import re
import shlex
import unicodedata
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from lowland.common.data.sources.aliases import MAYBE_NO_LABEL, NO_LABEL, tidy
from lowland.common.data.sources.base import Categories
from lowland.common.utils.console import note, warn
from lowland.common.utils.errors import InputError, some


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
