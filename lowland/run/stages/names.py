"""Refuses class names that a text encoder would misread, where no label could show that."""

import re
import unicodedata

import torch
from torch.nn.functional import normalize

from lowland.models.backbone import Backbone
from lowland.run.experiment import Experiment
from lowland.utils.messages import InputError

NEGATIONS = "no not non without nicht kein keine keinen ohne pas sans sin sem senza niet geen не нет без"
NEGATION = re.compile(rf"\b({'|'.join(NEGATIONS.split())})\b", re.IGNORECASE)
PREFIX = "class|category|group|label|type"
CODE = re.compile(rf"({PREFIX}|[a-z]{{1,2}}) ?\d+[a-z]?|(({PREFIX}) )?[a-z]|n?ok|ng", re.IGNORECASE)
SAME = 0.9999  # the cosine of two texts that the model cannot tell apart


def require_readable_names(experiment: Experiment, backbone: Backbone) -> None:
    unlabeled, classes = experiment.classes_without_label, experiment.table.classes
    if not (backbone.settings.reads_names and unlabeled) or len(experiment.split.test):
        return
    given = experiment.settings.data.words
    words = [given.get(name, name) for name in classes]
    texts = normalize(backbone.text_features(words))
    for name in unlabeled:
        place = classes.index(name)
        twins = [classes[other] for other in torch.where(texts @ texts[place] > SAME)[0].tolist() if other != place]
        if twins:
            _refuse(name, f"reads it as it reads '{twins[0]}'", "other words for one of them")
        _require_readable(name, re.sub(r"[\W_]+", " ", words[place]).strip(), backbone.reads_only_english)


def _require_readable(name: str, words: str, only_english: bool) -> None:
    if negation := NEGATION.search(words):
        _refuse(name, f"overlooks the word '{negation[0]}'", "words for what those images do show")
    if CODE.fullmatch(words) or not words:
        _refuse(name, "can read nothing into a code", "words for what its images show")
    if only_english and any(each.isalpha() and "LATIN" not in unicodedata.name(each, "") for each in words):
        _refuse(name, "reads only English", "English words for it")


def _refuse(name: str, fault: str, remedy: str) -> None:
    raise InputError(
        f"The class '{name}' has no label, and the model {fault}. Label some of its images, or give {remedy}, "
        "as in 'data.classes={NAME: WORDS, ...}'."
    )
