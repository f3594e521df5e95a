"""What the data says of an image's origin: a column, folder or file name that names a patient, a video or such."""

import os
import re
from collections.abc import Sequence

import numpy as np

from lowland.data.images import UNKNOWN, Rows
from lowland.data.sources.base import Categories, SourceSplit
from lowland.data.sources.names import tidy

NEVER_A_CLASS = "patient|mrn|donor|video|clip|burst|slide|wsi"
SURE = f"{NEVER_A_CLASS}|subject|subj|participant|person|individual|writer|speaker"
LIKELY = (
    "case|study|exam|visit|lesion|scan|series|sequence|seq|session|recording|event|encounter|specimen|sample|group|"
    "animal|mouse|rat|cow|pig|horse|fish|bird|plant|tree|plot|plate|scene|track|pid|vid|accession|serial|ear_?tag"
)
"""Each may also name a kind of thing, as `animal` does where it holds `cat` and `dog`."""
NO_ORIGIN = re.compile("annot|label|class|categ|target|project|task|job|licen|user|review|worker|domain|split|fold")
NUMBER = r"(?:id|uid|uuid|no|nr|num|number|name|code|key|file|filename|path|instance_?uid)"
FEWEST_ORIGINS = 5  # in a column or a level of folders whose name leaves it open
IN_A_FILES_NAME = {
    "Roboflow's versions": r"(.+)_(?:jpe?g|png|bmp|tiff?|webp)\.rf\.[0-9a-f]{16,}.*",
    "a video's name": r"(.+?)(?:[._](?:mp4|avi|mov|mkv|mpe?g|webm|wmv)[-_. #].*\d.*|[-_. ]frame[-_. ]?\d+)",
    "a burst's name": r".*burst(\d{14,}).*|(.+)_burst\d{1,3}(?:_cover)?",
    "the files' names": rf"(?:.*[-_. ])?((?:{SURE}|case|mouse|cow|animal|plant|vid)[-_ ]?\d+)[-_. ].+",
}
"""The group that matches is the origin."""


def columns_of_origins(columns: dict[str, list[str]], group: str | None) -> dict[str, Categories]:
    """Returns the column that `data.group` names or, under `auto`, each that seems to name origins."""
    if group == "auto":
        found = [header for header, cells in columns.items() if _names_origins(header, set(cells) - {""})]
    else:
        found = [header for header in columns if group and tidy(header) == tidy(group)][:1]
    return {header: Categories.named(list(map(tidy, columns[header]))) for header in found}


def origins_in_folders(names: Sequence[str]) -> bool:
    """Whether a level of folders below the classes names origins, as `patient_7` does, or many with numbers do."""
    distinct = set(names) - {""}
    are_numbered = len(distinct) >= FEWEST_ORIGINS and all(re.search(r"\d", each) for each in distinct)
    return are_numbered or names_its_kind(names)


def names_its_kind(names: Sequence[str]) -> bool:
    distinct = set(names) - {""}
    return bool(distinct) and all(re.fullmatch(rf"(?:{SURE}|{LIKELY})[-_]?\w*\d.*", tidy(each)) for each in distinct)


def origins_in(content: SourceSplit, group: str | None) -> dict[str, Categories]:
    """Returns each image's origin, by each column and each kind of name that tells one."""
    found: dict[str, Categories] = {}
    for header, each in content.groups.items():
        found.setdefault(kind_of(header), each)
    if group == "auto":
        found |= _origins_in_paths(list(map(content.images.name, range(len(content.images)))))
    return found


def kind_of(header: str) -> str:
    """Returns what a column names, so that `PatientID` in one table matches `patient_no` in another."""
    return re.sub(rf"(?<=...){NUMBER}$", "", re.sub(r"[\W_]", "", header.casefold())) or header


def mark(kind: str, name: str) -> str:
    """Spells an origin alike in all sources. A spreadsheet drops the zeros before a number."""
    return f"{kind}={int(name) if name.isdecimal() else tidy(name)}"


def names_the_classes(kind: str, origins: Rows, labels: Rows) -> bool:
    """Whether these are the classes by other names, as in `person_7/1.jpg`. One video of each class is not that."""
    return not re.search(f"{NEVER_A_CLASS}|Roboflow", kind) and follows(origins, labels)


def follows(origins: Rows, classes: Rows) -> bool:
    """Whether an image's class, or its domain, tells its origin."""
    known = classes != UNKNOWN
    pairs = np.unique(np.stack([classes[known], origins[known]]), axis=1)
    return bool((origins[known] != UNKNOWN).any()) and pairs.shape[1] == len(np.unique(pairs[0]))


def _origins_in_paths(paths: Sequence[str]) -> dict[str, Categories]:
    """Returns the origins that the paths of one source's images name, by where they name them."""
    if not any(paths):
        return {}
    absolute = [path for path in paths if path.startswith(os.sep)]
    start = len(os.path.commonpath(absolute)) if len(absolute) == len(paths) > 0 else 0
    folder = re.compile(rf"(?:.*?/)??((?:{SURE}|{LIKELY})[-_ ]?\d+)/.*", re.DOTALL)
    found = {"the folders' names": [folder.fullmatch(path[start:].lower()) for path in paths]}
    stems = [path.rpartition(os.sep)[2].rpartition(".")[0].lower() for path in paths]
    found |= {kind: list(map(re.compile(pattern).fullmatch, stems)) for kind, pattern in IN_A_FILES_NAME.items()}
    return {
        kind: Categories.named([match[match.lastindex or 0] if match else "" for match in matches])
        for kind, matches in found.items()
        if any(matches)
    }


def _names_origins(header: str, values: set[str]) -> bool:
    name = re.sub(r"[-.]", "_", tidy(header))
    if re.match("(is|has|with|contains|num|n)_", name):  # a flag or a count
        return False
    if re.fullmatch(rf"(?:\w+_)?(?:(?:{SURE})(?:_?{NUMBER})?|(?:{LIKELY})_?{NUMBER})", name):
        return not NO_ORIGIN.search(name)
    if re.fullmatch(LIKELY, name):
        return len(values) >= 2 * FEWEST_ORIGINS or all(re.search(r"\d", value) for value in values)
    return name.endswith("_id") and not NO_ORIGIN.search(name) and len(values) >= 2 * FEWEST_ORIGINS
