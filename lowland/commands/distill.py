"""`lowland distill`: a finished run labels its own training images, and a small model learns from those answers."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lowland.commands.inference.classifier import Classifier, load_on
from lowland.commands.inference.predictions import ON_THIS_MACHINE, experiment_of, logits_of, with_images
from lowland.data.images import UNKNOWN, Rows
from lowland.data.preprocessing import Size, sides
from lowland.data.reading import read_table
from lowland.data.split import apart_from, without
from lowland.data.table import SPLITS, ImageTable, other_in
from lowland.run.experiment import Experiment, Recipe
from lowland.run.folder.result import Result
from lowland.run.folder.run_folder import RunFolder
from lowland.run.recipes import changed, load_recipe, stored_recipe
from lowland.run.recipes.keys import parse_overrides
from lowland.run.stages.provenance import draw_split, labels_seen_by
from lowland.run.training import run as run_recipe
from lowland.utils import hardware
from lowland.utils.files import expanded
from lowland.utils.messages import InputError, counted, note, some
from lowland.utils.user_code import PYTHON

MORE_IMAGES = ("unlabeled", "val", "test")
READING = ("source", "classes", "make", "columns", "group", "no_label", "skip_unreadable", "pixel_range")
"""The keys of `data` that say where the teacher's images are, and how to read them."""
OF_THE_STUDENT = ("image_size", "resize", "balanced", "augment", "views", "flip", "strong", "strong_ops")
SHARE_TO_COMPARE_ON, FEWEST_TO_COMPARE_ON, MOST_TO_COMPARE_ON = 0.05, 20, 1000


def distill(run: Path, overrides: list[str], out: Path, trust_code: bool) -> Result:
    folder = RunFolder(expanded(run))
    folder.require_model()
    keys = parse_overrides(overrides)
    _require_only_free_keys(keys)
    places = {key: keys.pop(key) for key in list(keys) if key.removeprefix("data.") in ("source", *MORE_IMAGES)}
    teachers_recipe = stored_recipe(folder, *ON_THIS_MACHINE, places)
    recipe = load_recipe("ssl/student", _inherited(teachers_recipe, folder), keys)
    recipe = _with_the_teachers_shape(recipe, teachers_recipe.settings.data.size, "data.image_size" in keys)
    if recipe.settings.model.fit_head in ("text", "auto"):
        raise InputError("A student learns its classes from the teacher. Set model.fit_head to probe, or to false.")

    teacher = load_on(hardware.best_device(recipe.settings.device), folder, trust_code)
    # A new data.source alone says where the teacher's images have moved to, unless those never were files.
    only_moved = places.keys() == {"data.source"} and not stored_recipe(folder).settings.data.source.startswith(PYTHON)
    experiment = _teachers_images(teachers_recipe, folder, drawn_anew=bool(places) and not only_moved)
    table = _taught(experiment, teacher, recipe.settings.workers_on(teacher.backbone.device))
    return run_recipe(recipe, expanded(out), table=table)


def _require_only_free_keys(keys: dict[str, Any]) -> None:
    free = {"source", *MORE_IMAGES, *OF_THE_STUDENT, "unlabeled_ratio"}
    for key, value in keys.items():
        section, _, name = key.partition(".")
        if key == "task" or (section == "data" and name not in free):
            raise InputError(f"{key} comes from the teacher. Of `data`, distill takes: {', '.join(sorted(free))}.")
        if key in ("data.val", "data.test") and not isinstance(value, str):
            raise InputError(f"The teacher has seen all its labels, so {key} cannot cut any. Name other images there.")


def _inherited(teacher: Recipe, folder: RunFolder) -> dict[str, Any]:
    """Returns the student's keys that follow the teacher's."""
    data, own = teacher.settings.data, teacher.sections()["data"]
    keys = {key: own[key] for key in (*READING, "resize")}
    keys |= {key: own[key] for key in MORE_IMAGES if isinstance(own[key], str | list)}
    keys["layout"] = data.layout or (None if data.usual_layout == "class" else data.usual_layout)
    if data.flip is False:
        keys["flip"] = False
    return {"data": keys | {"teacher": str(folder.path)}}


def _with_the_teachers_shape(student: Recipe, teachers_size: Size, is_given: bool) -> Recipe:
    """Returns the recipe with images of its own area, but of the teacher's shape, so that it sees as much of them."""
    (height, width), own = sides(teachers_size), sides(student.settings.data.size)
    if is_given:
        if student.settings.data.resize == "crop" and not 0.9 < (own[0] / own[1]) / (height / width) < 1.1:
            raise InputError(
                f"Cropped to data.image_size, the student would not see what its teacher saw at [{height},{width}]. "
                "Give it that shape, or set data.resize=squash."
            )
        return student
    factor = math.sqrt(own[0] * own[1] / (height * width))
    return changed(student, {"data.image_size": [max(8, round(factor * side)) for side in (height, width)]})


def _teachers_images(recipe: Recipe, folder: RunFolder, drawn_anew: bool) -> Experiment:
    """Returns the teacher's stored images and roles. If `drawn_anew`, it reads the sources and splits them again."""
    if not drawn_anew:
        stored = experiment_of(recipe, folder)
        return with_images(stored, stored.split.rows)
    if recipe.settings.data.teacher:
        raise InputError(f"{folder.path} is a student. To add images, distill its teacher again.")
    experiment = draw_split(recipe, read_table(recipe.settings.data))
    table, split = experiment.table, experiment.split
    known = np.flatnonzero(labels_seen_by(folder, table))
    val, test = without(split.val, known), without(split.test, known)
    if left_out := len(split.val) + len(split.test) - len(val) - len(test):
        note(f"Not scoring {counted(left_out, 'image')} whose label, or a relative's label, the teacher has seen.")
    return replace(experiment, split=replace(split, val=val, test=test))


def _taught(experiment: Experiment, teacher: Classifier, workers: int) -> ImageTable:
    """Returns the student's table, in which each training image has the teacher's answer for its label."""
    table, split = experiment.table, experiment.split
    classes = _classes(table, teacher)
    labels = np.array([*map(classes.index, table.classes), UNKNOWN])[table.labels]
    # A teacher that is itself a student has only a model's labels, so none of its labels is kept.
    given = split.labeled[:0] if table.taught is not None else split.labeled
    # Images that a model picked are no fair sample to score on.
    val, test = (rows[:0] if table.are_suggested(rows) else rows for rows in (split.val, split.test))
    compared = _to_compare_on(table, without(split.training, given), given)
    train = apart_from(table, without(split.training, compared), compared)

    answered = np.concatenate([train, compared])
    taught = np.zeros((len(labels), len(classes)), np.float16)
    taught[answered, : len(teacher.classes)] = logits_of(teacher.backbone, table, answered, workers).softmax(1).numpy()
    taught[given] = labels[given, None] == np.arange(len(classes))
    labels[train], labels[compared] = taught[train].argmax(1), UNKNOWN

    by_split = {"train": train, "val": np.concatenate([val, compared]), "test": test}
    whole = replace(table, labels=labels, classes=classes, taught=taught, suggested=False)
    splits = np.concatenate([np.full(len(rows), SPLITS.index(name)) for name, rows in by_split.items()])
    return replace(whole.subset(np.concatenate(list(by_split.values()))), splits=splits)


def _classes(table: ImageTable, teacher: Classifier) -> list[str]:
    """Returns the teacher's classes, with `other` if only the held-out images have that."""
    new = [name for name in table.classes if name not in teacher.classes]
    if new and (len(new) > 1 or other_in(new) is None):
        raise InputError(f"The images have classes that the teacher lacks: {some(new)}. Train a new teacher on them.")
    return [*teacher.classes, *new]


def _to_compare_on(table: ImageTable, unlabeled: Rows, labeled: Rows) -> Rows:
    """Returns the rows to compare the student with the teacher on. They are unlabeled, and make up whole origins.

    A handful would say nothing and miscalibrate the student, so a pool that cannot spare more gives none.
    """
    free = apart_from(table, unlabeled, labeled)
    if len(free) < 4 * FEWEST_TO_COMPARE_ON:
        return free[:0]
    room = np.clip(int(SHARE_TO_COMPARE_ON * len(free)), FEWEST_TO_COMPARE_ON, MOST_TO_COMPARE_ON)
    sizes = np.bincount(table.origins[free])
    chosen = set[int]()
    for origin in table.origins[free[table.hashes[free].argsort(kind="stable")]].tolist():
        if origin not in chosen and sizes[origin] <= room:
            chosen.add(origin)
            room -= sizes[origin]
    compared = free[np.isin(table.origins[free], list(chosen))]
    return compared if 2 * len(compared) >= FEWEST_TO_COMPARE_ON else free[:0]  # large origins may leave the room empty
