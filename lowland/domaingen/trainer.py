"""Trains on some domains, selects on their validation parts, and tests on a domain that it has never seen."""

from functools import cached_property

import numpy as np

from lowland.common.data.images import Rows
from lowland.common.data.long_tail import cut_long_tails
from lowland.common.data.sources.base import UNKNOWN
from lowland.common.data.split import (
    Split,
    held_out_fold,
    hold_out,
    keep_labels,
    require_every_class,
    with_labels,
)
from lowland.common.data.table import ImageTable
from lowland.common.training.trainer import Trainer
from lowland.common.utils.console import warn
from lowland.common.utils.errors import InputError, some
from lowland.common.utils.randomness import seed_for
from lowland.domaingen.benchmarks import has_published_split, recognize, warn_if_changed
from lowland.domaingen.settings import DomainSettings
from lowland.domaingen.split import domain_seed, in_and_out, in_folder_order


def labeled_rows(table: ImageTable) -> Rows:
    """Of any of a source's own splits."""
    return with_labels(table, table.rows("train", "val", "test"))


def domains_of(table: ImageTable) -> list[str]:
    """The domains that have labels, in plain string order."""
    rows = labeled_rows(table)
    if len(lost := rows[table.domains[rows] == UNKNOWN]):
        raise InputError(
            f"domaingen needs a domain for each labeled image, but {len(lost):,} have none, such as "
            f"{table.name_of(lost[0])}. Use DOMAIN/CLASS/image folders, or data with a `domain` column."
        )
    return [table.domain_names[index] for index in np.unique(table.domains[rows])]


class DomainTrainer(Trainer):
    Settings = DomainSettings
    selection = "source"
    crops = True
    settings: DomainSettings

    @cached_property
    def domains(self) -> list[str]:
        return domains_of(self.table)

    @property
    def dataset(self) -> str:
        return recognize(self.domains) or self.table.name

    @property
    def targets(self) -> list[str]:
        return self.settings.data.test_domains if self.settings.data.adapt else []

    def draw_split(self) -> Split:
        table, data, seed = self.table, self.settings.data, self.settings.split_seed
        self._check_domains()
        self._check_classes()
        roles: dict[str, list[Rows]] = {role: [] for role in Split.roles()}
        known, never_labeled = labeled_rows(table), self._never_labeled()
        # A source's own splits count only where no domain is held out, since the benchmarks merge them.
        own = [] if data.test_domains or data.rules == 1 else ["val", "test"]
        given = {role: rows for role in own if len(rows := with_labels(table, table.rows(role)))}
        for role, rows in given.items():
            known = np.setdiff1d(known, rows)
            roles[role] += [] if data.folds and role == "test" else [rows]
        cuts = {"val": data.val, "test": None if data.test_domains or data.folds else data.test} | dict.fromkeys(given)
        fold = known[:0]
        if data.folds:
            fold = held_out_fold(table, np.concatenate([known, *never_labeled]), known, data.folds, data.fold, seed)
            roles["test"].append(np.intersect1d(fold, known))
        by_domain = self.groups(np.setdiff1d(known, fold))
        published = has_published_split(self.domains) and not data.group
        by_units = {} if published else self._cut_units(by_domain, cuts)
        for index, (name, rows) in enumerate(by_domain.items()):
            if by_units and name not in data.test_domains:
                inside, outside = np.setdiff1d(rows, by_units["val"]), np.intersect1d(rows, by_units["val"])
            else:
                inside, outside = in_and_out(in_folder_order(table, rows), cuts["val"] or 0, domain_seed(seed, index))
            if name in data.test_domains:
                roles["test"].append(inside)
                roles["oracle"].append(outside)
                continue
            if cuts["val"] and not len(outside):
                raise InputError(f"data.val={data.val} of the {len(rows)} images in '{name}' leaves none. Raise it.")
            if cuts["test"]:
                roles["test"].append(
                    np.intersect1d(inside, by_units["test"])
                    if by_units
                    else hold_out(table, inside, cuts["test"], seed_for(seed, name), "test")
                )
                inside = np.setdiff1d(inside, roles["test"][-1])
            roles["val"].append(outside)
            labeled = inside
            if data.imbalance:
                labeled, inside = cut_long_tails(table, inside, data, seed_for(seed, name), f" in '{name}'")
            elif data.labels:
                labeled = keep_labels(table, inside, data.labels, seed_for(seed, name), f" in '{name}'")
            roles["labeled"].append(labeled)
            roles["unlabeled"].append(inside)
        roles["unlabeled"] += [np.setdiff1d(rows, fold) for rows in never_labeled] if data.folds else never_labeled
        return Split(**{role: np.concatenate([np.empty(0, np.int64), *rows]) for role, rows in roles.items()})

    def groups(self, rows: Rows) -> dict[str, Rows]:
        """Unlabeled images of no domain that has labels go together, under the empty name."""
        groups = self.table.by_domain(rows)
        others = [groups.pop(name) for name in list(groups) if name not in self.domains]
        return groups | ({"": np.concatenate(others)} if others else {})

    def _cut_units(self, by_domain: dict[str, Rows], cuts: dict[str, float | None]) -> dict[str, Rows]:
        """The validation and test images of all source domains at once, since a group may span several."""
        data, seed, held = self.settings.data, self.settings.split_seed, {}
        rest = np.concatenate([rows for name, rows in by_domain.items() if name not in data.test_domains])
        for role, fraction in cuts.items():
            held[role] = hold_out(self.table, rest, fraction, seed, role) if fraction else rest[:0]
            rest = np.setdiff1d(rest, held[role])
        return held

    def _check_domains(self) -> None:
        domains, held_out = self.domains, self.settings.data.test_domains
        if unknown := [name for name in held_out if name not in domains]:
            raise InputError(f"data.test_domain: there is no domain '{unknown[0]}'. Choose from: {some(domains, 50)}.")
        sources = [name for name in domains if name not in held_out]
        if not sources:
            raise InputError(f"data.test_domain holds out every domain ({some(domains)}). Leave one to train on.")
        if self.settings.data.adapt and not held_out:
            raise InputError(
                f"data.adapt needs a domain to adapt to. Set data.test_domain to one of: {some(domains, 50)}."
            )
        comparing = [part for part in self.method.parts.values() if part.compares_domains]
        if len(sources) < 2 and not all(part.adapts and self.targets for part in comparing):
            raise InputError(
                f"method={self.settings.method} compares two source domains, but '{sources[0]}' is the only one. "
                "Add a domain, hold out fewer, or use method=sam."
            )

    def _check_classes(self) -> None:
        table, rows = self.table, labeled_rows(self.table)
        require_every_class(table, rows)
        if benchmark := recognize(self.domains):
            warn_if_changed(benchmark, len(rows), len(table.classes))
        for domain, members in self.groups(rows).items():
            counts = np.bincount(table.labels[members], minlength=len(table.classes))
            if missing := [f"'{table.classes[label]}'" for label in np.flatnonzero(counts == 0)]:
                warn(f"Domain '{domain}' has no image of class {some(missing)}. Classes keep their numbers.")

    def _never_labeled(self) -> list[Rows]:
        """The images that came without labels, less those of a held-out domain."""
        table, held_out = self.table, self.settings.data.test_domains
        groups = self.groups(np.setdiff1d(table.rows("train", "unlabeled"), labeled_rows(table)))
        if held_out and "" in groups:
            raise InputError(
                f"Unlabeled images such as {table.name_of(groups[''][0])} name no domain of "
                f"{some(self.domains, 50)}, so they might be of the held-out one. "
                "Put them in DOMAIN/ folders, or give them a `domain` column."
            )
        return [rows for name, rows in groups.items() if name not in held_out]
