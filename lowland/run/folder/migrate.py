"""Turns what any release stored into today's form, in memory. No other file knows an old format, or a format's number.

Format 1 is that of commit b120537. Commit c981911 wrote it too, but for `config.yaml`, which had format 2.
Format 3 is that of commit 66c4b97.
"""

import base64
import hashlib
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowland.data.decoding import DEPTH, FOURTH_BAND, WHITE, decode
from lowland.data.images import Encoded, Files, Joined, Rows, content_hash
from lowland.data.origins import Traces, origins_of
from lowland.data.readers import read_source
from lowland.data.reading import gather, join, read_table
from lowland.data.settings import ON_THE_HUB, DataSettings, is_path
from lowland.data.sources import sheets
from lowland.data.sources.arrays import from_torchvision
from lowland.data.sources.base import Categories, Source, SourceSplit
from lowland.data.sources.columns import ReaderOptions
from lowland.data.sources.digits import BUILT_IN
from lowland.data.sources.listing import Account, listing, walk
from lowland.data.sources.manifest import path_from
from lowland.data.sources.names import COLUMNS, PLAIN_SPLITS, tidy
from lowland.data.sources.python import Items
from lowland.data.table import ImageTable
from lowland.utils.messages import InputError, warn
from lowland.utils.user_code import PYTHON, Passed, code_files
from lowland.utils.yaml_text import flatten, merge, parse

FORMAT = 4

RETIRED_KEYS = "calibrate", "evaluate_start", "data.rules"
# The keys that each format added, with the values that earlier runs had. Those of a part count where a run has it.
ADDED_IN_2 = parse(
    """
    cuda_graph: auto
    data: {columns: {split: null}, group: null, pixel_range: null, imbalance: null, unlabeled_imbalance: null,
      unlabeled_largest: null, folds: null, fold: 0, views: auto, strong: fixmatch}
    model: {frozen: false, lora: 0, drop_path: 0.0}
    optimizer: {layer_decay: 1.0, nesterov: true, head_only: 0}
    ssl: {optimizer.decay_on: kernels}
    domaingen: {optimizer.decay_on: all}
    freematch: {max_threshold: 1.0}
    iam: {halve_rho_at: null}
    ivon: {rate: null}
    """,
    __name__,
)
ADDED_IN_3 = {
    "device": "auto",
    "data": {"classes": None, "make": None, "no_label": [], "resize": "squash", "adapt": False, "teacher": None},
    "model": {"second": None, "find_other": True, "templates": ["a photo of a {}."]},
}
ADDED_IN_4 = {
    "data": {"cutout": True, "strong_labeled": False, "labels_pattern": None},
    "model": {"patches": False},
    "fixmatch": {"passes": "one"},
    "sft": {"frozen": False},
}
ONE_PASS_SINCE_4 = {"fixmatch", "flexmatch", "freematch", "softmatch", "adamatch", "uda", "simmatch", "finessl"}
RENAMED_STATE = {"stretches": "segments", "h + d": "precision"}
FIRST_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
FIRST_PIXEL_RANGE = [0.0, float(WHITE)]


def stamped(content: dict[str, Any]) -> dict[str, Any]:
    return {"format": FORMAT} | content


def unstamped(content: Any, path: Path | str) -> dict[str, Any]:
    """Returns a stored file's content without its format, once that is known to be one of ours."""
    found = content.get("format") if isinstance(content, dict) else None
    if type(found) is not int or found < 1:
        raise InputError(f"{path} names no format that Lowland has written. It is damaged, or is another program's.")
    if found > FORMAT:
        raise InputError(f"{path} has format {found}, and this Lowland reads up to {FORMAT}. Upgrade Lowland.")
    return {key: value for key, value in content.items() if key != "format"}


def recipe(content: dict[str, Any], path: Path | str) -> dict[str, Any]:
    """Upgrades a recipe's keys. One with a format and no `base` was stored in full, and gets any key it lacks."""
    stored_in_full = "format" in content and "base" not in content
    keys = merge({}, unstamped(stamped(content), path))
    if stored_in_full and content["format"] == 1:
        keys = _with_added(ADDED_IN_2, keys)
    if stored_in_full and content["format"] < 3:
        keys = _with_added(ADDED_IN_3, keys)
        if "swad" in keys:
            keys = merge({"swad": {"constant_rate": keys["optimizer"]["schedule"] == "constant"}}, keys)
    if stored_in_full and content["format"] < 4:
        keys = _with_added(ADDED_IN_4, keys)
    flat = flatten(keys)
    frozen_without_start = stored_in_full and flat.get("model.frozen") and flat.get("evaluate_start") is False
    if frozen_without_start and flat["evaluate_every"] >= flat["steps"]:  # it scored its last step alone
        keys["evaluate_every"] = None
    for key in flat.keys() & RETIRED_KEYS:
        if not stored_in_full:
            warn(f"{path} has the key {key}, which no longer does anything.")
        section, _, name = key.rpartition(".")
        del (keys[section] if section else keys)[name]
    return keys


def plan(content: Any, path: Path) -> dict[str, Any]:
    """Upgrades a sweep's `plan.json`, whose recipe has no format of its own."""
    planned = unstamped(content, path)
    number = content["format"]
    if number == 1 and "rules" in planned["recipe"]["data"]:
        number = 2
    return planned | {"recipe": recipe({"format": number} | planned["recipe"], path)}


def checkpoint(content: Any, path: Path, kinds: Mapping[str, str], settings: Any) -> dict[str, Any]:
    """Upgrades a checkpoint. `kinds` has the kind of each of the run's parts by name, and `settings` are the run's."""
    state = unstamped(content, path)
    if content["format"] >= 3:
        return state
    step = state["step"]
    for name, kind in kinds.items():  # the memory of these three kinds was stored by its kind
        if kind in ("objective", "rule", "regularizer"):
            step[f"parts/{name}/memory"] = step.pop(kind, {})
        step.setdefault(f"parts/{name}/memory", {})
    for holder in ("average", "parts/ivon/memory"):
        for old in RENAMED_STATE.keys() & step.get(holder, {}).keys():
            step[holder][RENAMED_STATE[old]] = step[holder].pop(old)
    step["meter"] = {name: (total, torch.as_tensor(count).to(total)) for name, (total, count) in step["meter"].items()}

    state["selection"] = {"trained": state.pop("selected"), "start": state.pop("start", {})}
    for evaluation in filter(None, state["selection"].values()):
        evaluation["answers"] = {name: _answers(counts) for name, counts in evaluation.pop("confusions").items()}
    model = settings.model
    was_rounded = model.frozen or model.lora or model.is_in_repository  # to whole patches, as any is today
    return {"trunk": None, "image_size": None if was_rounded else settings.data.size} | state


def earlier_code_digest(name: str) -> str:
    """Returns the hash that format 3 stored of a user's code, which counted its comments too."""
    return hashlib.sha256(b"".join(code_files(name))).hexdigest()[:16]


def made_two_passes(split: Path, parts: Collection[str], model: Any) -> bool:
    """Whether the run with this `split.json` began when FixMatch and its successors made two passes, and felt that."""
    had_no_statistics = model.frozen or model.freeze_batchnorm
    if had_no_statistics or ONE_PASS_SINCE_4.isdisjoint(parts) or not split.exists():
        return False
    return bool(json.loads(split.read_bytes())["format"] < 4)


def held_out(content: Any, path: Path, has_validation: bool) -> dict[str, Any]:
    """Upgrades `held_out.json`. No release before format 3 held a domain out for it."""
    role = "validation" if has_validation else "cross-validated"
    return {"role": role, "new_domains": None} | unstamped(content, path)


def model_metadata(content: Any, path: Path, config: Path, checksum: str) -> dict[str, Any]:
    """Upgrades what a saved model says of itself. `checksum` is that of its weights as they are now."""
    about = unstamped(content, path)
    if content["format"] >= 3:
        return about
    stored = _stored_data_keys(config)
    pixel_range = stored.get("pixel_range") if stored.get("rules") == 2 else FIRST_PIXEL_RANGE
    return {"checksum": checksum, "pixel_range": pixel_range, "precision": "fp32", "resize": "squash"} | about


def trained_on(content: dict[str, Any], table: ImageTable) -> Rows | None:
    """Returns the likeness of the images that a `split.json` says its weights have seen, or None if it does not say.

    Of an old run's images, only those in `table` can be told.
    """
    if "trained_on" not in content:
        return table.likeness[content["unlabeled"]] if content["fingerprint"] == table.fingerprint else None
    seen = np.frombuffer(base64.b64decode(content["trained_on"]), "<i8")
    if content["format"] >= 3:
        return seen
    rows = table.readable(np.arange(len(table.hashes)))
    return table.likeness[rows[np.isin([_old_pixel_hash(table, row) for row in rows], seen)]]


def listing_of(config: Path, data: DataSettings, passed: Passed) -> ImageTable | None:
    """Lists `data` as the release did that started the run with this `config`, if that was one before format 3.

    Those left nothing out by its kind, doubted nothing, and searched for no origins.
    """
    stored = _stored_data_keys(config)
    if "rules" not in stored:
        return None
    data, read = data.model_copy(update={"group": stored.get("group")}), _second_source
    if stored["rules"] == 1:
        data, read = data.model_copy(update={"pixel_range": FIRST_PIXEL_RANGE}), _first_source
    by_split = gather(data, partial(read, data=data, passed=passed))
    listed = join(by_split, by_split["train"][0].labels.names, data, Account(strict=False))
    return replace(listed, origins=origins_of(Traces.of(listed, np.arange(len(listed.hashes))), by_look=False))


def table(config: Path, about: dict[str, Any], data: DataSettings, passed: Passed) -> ImageTable:
    """Makes the table of a run that stored none, from its sources, which must be as they were.

    `about` is its `split.json`. Readers that are not strict list what those of c981911 did, and must go on doing so.
    """
    listed, fingerprint = listing_of(config, data, passed) or read_table(data, passed), about["fingerprint"]
    if data.source.startswith(PYTHON) and len(about["classes"]) == len(listed.classes):  # they had other names
        listed = replace(listed, classes=about["classes"])
    if listed.fingerprint == fingerprint:
        return listed
    hashes = [_old_hash(listed, row) for row in range(len(listed.hashes))]
    if replace(listed, hashes=np.array(hashes, np.int64)).fingerprint == fingerprint:
        return listed
    raise InputError(
        f"The data is not what the run in {config.parent} started on, and that run has no table of its images. "
        "Name the original data in data.source. To evaluate, data.test can name other images."
    )


def _with_added(added: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    """Fills a recipe's gaps from `added`: its plain keys, the sections that the recipe has, and its task's keys."""
    own = {name: value for name, value in added.items() if name in keys or not isinstance(value, dict)}
    return merge(merge(own, added.get(str(keys.get("task")), {})), keys)


def _stored_data_keys(config: Path) -> dict[str, Any]:
    """Returns the `data` section of a run's recipe as it was stored, with the `rules` that it was read by."""
    content = parse(config.read_bytes(), str(config))
    return ({"rules": 1} if content.get("format") == 1 else {}) | content["data"]


def _answers(confusion: torch.Tensor) -> torch.Tensor:
    """Turns counts of [true class, predicted class], dense or sparse, into a pair of those for each image."""
    counts = confusion.to_sparse().coalesce()
    return counts.indices().repeat_interleave(counts.values(), dim=1)


def _old_hash(table: ImageTable, row: int) -> int:
    """Returns an image's hash where it was not that of its content: a passed image, or a file of over 8 bits."""
    images, place = table.images.locate(row) if isinstance(table.images, Joined) else (table.images, row)
    if isinstance(images, Items):
        image = images.open(place)
        return content_hash(hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest())
    if isinstance(images, Encoded) and row not in table.faults and _was_deep(images, place):
        rule = tuple(table.pixel_range) if table.pixel_range else None
        return content_hash(images.content(place) + repr(rule).encode())
    return int(table.hashes[row])


def _was_deep(images: Encoded, row: int) -> bool:
    info = images.open(row, at_least=32).info
    return DEPTH in info or FOURTH_BAND in info


def _old_pixel_hash(table: ImageTable, row: int) -> int:
    images, place = table.images.locate(row) if isinstance(table.images, Joined) else (table.images, row)
    if not isinstance(images, Encoded):
        return _old_hash(table, row)
    image = decode(images.content(place), images.pixel_range, at_least=32, in_srgb=False)
    return content_hash(repr(image.size).encode() + image.tobytes())


def _second_source(location: str, labeled: bool, data: DataSettings, passed: Passed) -> Source:
    return read_source(location, data, Account(strict=False), passed, labeled)


def _first_source(location: str, labeled: bool, data: DataSettings, passed: Passed) -> Source:
    """Reads a source as the first release did: seven formats, plain names of splits, and every label as written."""
    path, reading = (
        Path(location),
        ReaderOptions(data.columns, data.group, FIRST_PIXEL_RANGE, labeled, Account(strict=False)),
    )
    if location in BUILT_IN or location.startswith(PYTHON) or path.suffix == ".npz":
        return _second_source(location, labeled, data, passed)
    if is_path(location) and path.is_file() and path.suffix.lower() in sheets.SUFFIXES:
        return _first_manifest(path, reading)
    if is_path(location) and path.is_dir() and (found := from_torchvision(path)):
        return found
    if is_path(location) and not (
        path.suffix == ".parquet" or any(path.glob("*.parquet")) or any(path.glob("*/*.parquet"))
    ):
        return _first_folders(path, data, labeled)

    from lowland.data.sources.huggingface import hub_tables, parquet_tables, source_split

    tables = parquet_tables(path) if is_path(location) else hub_tables(ON_THE_HUB.get(location) or location[3:])
    named = {PLAIN_SPLITS[key.lower()]: each for key, each in tables.items() if key.lower() in PLAIN_SPLITS}
    gray = location == "fashion-mnist"
    return {split: replace(source_split(each, location, reading), gray=gray) for split, each in named.items()}


def _first_folders(root: Path, data: DataSettings, labeled: bool) -> Source:
    account = Account(strict=False)

    def listed(folder: Path, labeled: bool) -> SourceSplit:
        files = [
            (below.relative_to(folder).parts, f"{below}{os.sep}{name}")
            for below, names in walk(folder, account)
            for name in names
            if name.lower().endswith(FIRST_SUFFIXES)
        ]

        def level(index: int) -> Categories:
            return Categories.named([place[index] if place[index:] else "" for place, _ in files])

        has_domains = (data.layout or data.usual_layout) == "domain/class"
        labels = level(int(has_domains)) if labeled else Categories.unknown(len(files))
        images = Files([path for _, path in files], FIRST_PIXEL_RANGE)
        return SourceSplit(images, labels, level(0) if has_domains else None)

    with_images = [name for name in listing(root, account)[0] if any(names for _, names in walk(root / name, account))]
    splits = {PLAIN_SPLITS.get(name.lower(), ""): name for name in with_images}
    if "" in splits or "train" not in splits:
        return {"train": listed(root, labeled)}
    return {split: listed(root / name, labeled and split != "unlabeled") for split, name in splits.items()}


def _first_manifest(path: Path, reading: ReaderOptions) -> Source:
    headers, rows = sheets.read_sheet(path, reading)
    known = [name for role in COLUMNS for name in reading.columns.names_for(role)]
    usual = [header for header in headers if tidy(header) in known]
    image, *others = (reading.find(role, usual, str(path)) or "" for role in ("image", "label", "domain", "split"))
    entries = {}
    for _, row in rows:
        label, domain, split = (" ".join(row.get(column, "").split()) for column in others)
        entries[path_from(path.parent, row.get(image, ""))] = label, domain, PLAIN_SPLITS.get(split.lower(), "train")
    classes, source = [label for label, _, _ in entries.values()], {}
    for split in {split for _, _, split in entries.values()}:
        members = {file: entry for file, entry in entries.items() if entry[2] == split}
        labels, domains, _ = zip(*members.values(), strict=True)
        images = Files(list(members), FIRST_PIXEL_RANGE)
        source[split] = SourceSplit(images, Categories.named(labels, classes), Categories.named(domains))
    return source
