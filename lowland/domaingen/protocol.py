"""DomainBed's protocol: train on some domains, select on their validation parts, and test on an unseen domain."""

import hashlib

import numpy as np

from lowland.common.part import Method
from lowland.data.benchmarks import BENCHMARKS, recognize
from lowland.data.images import UNKNOWN, Rows
from lowland.data.split import (
    Split,
    apart_from,
    cut_long_tails,
    held_out_fold,
    hold_out,
    keep_labels,
    require_classes_apart,
    require_every_class,
    with_labels,
    without,
)
from lowland.data.table import ImageTable, other_in
from lowland.domaingen.settings import DomainData, DomainSettings
from lowland.utils.messages import InputError, some, warn
from lowland.utils.randomness import seed_for


def warn_if_changed(name: str, table: ImageTable, rows: Rows) -> None:
    """Warns where these `rows` cannot be split as DomainBed splits the benchmark `name`."""
    published, images, classes = BENCHMARKS[name], len(rows), len(table.classes)
    if (images, classes) != (published.images, published.classes):
        today = " DomainBed's own download now gives 24,330." if name == "TerraIncognita" else ""
        warn(
            f"This copy of {name} has {images:,} images in {classes} classes, but the published tables used "
            f"{published.images:,} in {published.classes}, so the results are not quite comparable.{today}"
        )
    has_files = not name.endswith("MNIST")
    if has_files and not all(map(table.images.name, rows.tolist())):
        warn(
            f"This copy of {name} lacks its files' names, by which DomainBed orders the images. So the split has "
            "DomainBed's sizes, but other images. For the same ones, name DomainBed's folder in data.source."
        )


def domain_seed(trial: int, domain: int) -> int:
    return int(hashlib.md5(str((trial, domain)).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


def in_and_out_parts(table: ImageTable, rows: Rows, fraction: float, trial: int) -> tuple[Rows, Rows]:
    """Returns the "in" parts of all domains, and the "out" parts, which have this fraction of each."""
    inside, outside = [], []
    for index, members in enumerate(table.by_domain(rows).values()):
        order = np.random.RandomState(domain_seed(trial, index)).permutation(len(members))
        shuffled, cut = _in_folder_order(table, members)[order], int(len(members) * fraction)
        inside.append(shuffled[cut:])
        outside.append(shuffled[:cut])
    return np.concatenate(inside), np.concatenate(outside)


def _in_folder_order(table: ImageTable, rows: Rows) -> Rows:
    """Sorts by class name and then by file name, as the images lie in DomainBed's folders."""

    def place(row: int) -> tuple[str, str]:
        return table.classes[table.labels[row]], table.images.name(row).rpartition("/")[2]

    return np.array(sorted(rows.tolist(), key=place), np.int64)


def labeled_rows(table: ImageTable) -> Rows:
    """Returns the labeled images of all a source's own splits."""
    return with_labels(table, table.rows("train", "val", "test"))


def domains_of(table: ImageTable) -> list[str]:
    """Returns the domains that have labels, in plain string order."""
    rows = labeled_rows(table)
    if len(lost := rows[table.domains[rows] == UNKNOWN]):
        raise InputError(
            f"domaingen needs a domain for each labeled image, but {len(lost):,} have none, such as "
            f"{table.name_of(lost[0])}. Use DOMAIN/CLASS/image folders, or data with a `domain` column."
        )
    return [table.domain_names[index] for index in np.unique(table.domains[rows])]


def by_domain(table: ImageTable, rows: Rows) -> dict[str, Rows]:
    """Sorts rows by domain. Unlabeled images of no domain that has labels go together, under the empty name."""
    domains, known = table.by_domain(rows), domains_of(table)
    others = [domains.pop(name) for name in list(domains) if name not in known]
    return domains | ({"": np.concatenate(others)} if others else {})


def draw_split(table: ImageTable, settings: DomainSettings, method: Method) -> Split:
    data, seed, domains = settings.data, settings.split_seed, domains_of(table)
    train, further = labeled_rows(table), _never_labeled(table, data)
    val = test = oracle = train[:0]
    if not settings.model.reads_names:
        require_every_class(table, train)
    if not len(train) and not data.test_domains:
        return Split(train, further, val, test, oracle)
    _check_domains(domains, settings, method)
    _check_classes(table, domains)
    if not data.test_domains:  # with one, a source's own splits are merged, as the benchmarks do
        val, test = (with_labels(table, table.rows(split)) for split in ("val", "test"))
        train = without(train, np.concatenate([val, test]))
    if data.folds:
        fold = held_out_fold(table, np.concatenate([train, further]), train, data.folds, data.fold, seed)
        test, train, further = np.intersect1d(fold, train), without(train, fold), without(further, fold)

    has_own_val = bool(len(val))
    inside, outside = in_and_out_parts(table, train, 0 if has_own_val else data.val or 0, seed)
    if data.test_domains:
        in_test_domain = np.concatenate([table.by_domain(train)[name] for name in data.test_domains])
        test, oracle = inside[np.isin(inside, in_test_domain)], outside[np.isin(outside, in_test_domain)]
        train, inside, outside = (without(rows, in_test_domain) for rows in (train, inside, outside))
    apart = apart_from(table, train, np.concatenate([val, test, oracle]))
    require_classes_apart(table, train, apart)
    train = apart
    if table.is_benchmark:
        train, val = inside, np.concatenate([val, outside])
    elif data.val and not has_own_val:
        val = hold_out(table, train, data.val, seed, "val")
        train = without(train, val)
    if data.val and not has_own_val:
        _require_validation(table, train, val, data.val)
    if data.test and not len(test):
        test = hold_out(table, train, data.test, seed, "test")
        train = without(train, test)

    cuts = [_labels_of(table, name, rows, data, seed) for name, rows in table.by_domain(train).items()]
    labeled, pools = zip(*cuts, strict=True)
    return Split(np.concatenate(labeled), np.concatenate([*pools, further]), val, test, oracle)


def _labels_of(table: ImageTable, domain: str, rows: Rows, data: DomainData, seed: int) -> tuple[Rows, Rows]:
    """Returns the training `rows` of a domain that keep their labels, and all that are trained on."""
    seed, where = seed_for(seed, domain), f" in '{domain}'"
    if data.imbalance:
        return cut_long_tails(table, rows, data, seed, where)
    return keep_labels(table, rows, data.labels, seed, where) if data.labels else rows, rows


def _require_validation(table: ImageTable, train: Rows, val: Rows, fraction: float) -> None:
    for name, rows in table.by_domain(train).items():
        if name not in table.by_domain(val):
            raise InputError(f"data.val={fraction} of the {len(rows)} images in '{name}' leaves none. Raise it.")


def _check_domains(domains: list[str], settings: DomainSettings, method: Method) -> None:
    data = settings.data
    if unknown := [name for name in data.test_domains if name not in domains]:
        raise InputError(f"data.test_domain: there is no domain '{unknown[0]}'. Choose from: {some(domains, 50)}.")
    sources = [name for name in domains if name not in data.test_domains]
    if not sources:
        raise InputError(f"data.test_domain holds out every domain ({some(domains)}). Leave one to train on.")
    comparing = [part for part in method.parts.values() if part.compares_domains]
    if len(sources) < 2 and not all(part.adapts and data.adapt for part in comparing):
        raise InputError(
            f"method={settings.method} compares two source domains, but '{sources[0]}' is the only one. "
            "Add a domain, hold out fewer, or use method=sam."
        )


def _check_classes(table: ImageTable, domains: list[str]) -> None:
    rows = labeled_rows(table)
    if benchmark := recognize(table, domains):
        warn_if_changed(benchmark, table, rows)
    used = set(table.labels[rows].tolist()) - {other_in(table.classes)}
    for domain, members in table.by_domain(rows).items():
        counts = np.bincount(table.labels[members], minlength=len(table.classes))
        if missing := [f"'{table.classes[label]}'" for label in np.flatnonzero(counts == 0) if label in used]:
            warn(f"Domain '{domain}' has no image of class {some(missing)}. Classes keep their numbers.")


def _never_labeled(table: ImageTable, data: DomainData) -> Rows:
    """Returns the images that came without labels, less those of a held-out domain."""
    rows = np.setdiff1d(table.rows("train", "unlabeled"), labeled_rows(table))
    domains = by_domain(table, rows)
    if data.test_domains and "" in domains:
        raise InputError(
            f"Unlabeled images such as {table.name_of(domains[''][0])} name no domain of "
            f"{some(domains_of(table), 50)}, so they might be of the held-out one. "
            "Put them in DOMAIN/ folders, or give them a `domain` column."
        )
    return np.concatenate([rows[:0], *(own for name, own in domains.items() if name not in data.test_domains)])
