"""Makes zero-shot heads from a run's class names."""

import numpy as np
from torch import nn
from torch.nn.functional import pad

from lowland.common.experiment import Experiment
from lowland.common.features.heads import linear, text_head
from lowland.common.models.backbone import Backbone


def head_of_names(experiment: Experiment, backbone: Backbone) -> nn.Linear:
    words = experiment.settings.data.words
    return head_of_words([words.get(name, name) for name in experiment.table.classes], backbone)


def head_of_words(words: list[str], backbone: Backbone) -> nn.Linear:
    """Returns a head with a logit for each of the `words`. Of a pair, it reads the first backbone alone."""
    assert backbone.encode_texts is not None
    texts = [
        template.replace("{}", each.replace("_", " ")) for each in words for template in backbone.settings.templates
    ]
    features = backbone.encode_texts(texts).unflatten(0, (len(words), -1))
    head = text_head(features, length=1 if backbone.members else float(np.linalg.norm(backbone.probe())))
    return linear(pad(head.weight, (0, backbone.linear.in_features - head.in_features)), head.bias)
