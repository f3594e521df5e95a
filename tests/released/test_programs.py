"""Programs written from the manual of 0.1.0. They pass under that release too, and are never changed."""

import json
import math
from typing import Annotated

import pytest
import torch
from PIL import Image
from pydantic import NonNegativeFloat
from torch.nn.functional import cross_entropy

import lowland
from lowland.common.data.batches import Batch
from lowland.common.objective import Goal, Objective
from lowland.common.settings import Around
from lowland.domaingen.objectives import FeatureMatching
from lowland.registry import PARTS
from lowland.ssl.pseudo_labeling import PseudoLabeling

SMALL = "steps=3", "batch_size=4", "precision=fp32", "workers=0", "data.image_size=8", "model.name=cnn-2"
DOMAINS = "domaingen/digits", "data.labels=20", "data.test_domain=75"


class EntMin(Objective):
    """Makes the predictions on unlabeled images confident."""

    uses_unlabeled = True

    weight: Annotated[NonNegativeFloat, Around(10)] = 0.1
    """The weight of the entropy."""

    def goal(self, batch, clean, context):
        labeled = len(batch.labels)

        def terms(logits):
            log_p = logits[labeled:].log_softmax(1)
            entropy = -(log_p.exp() * log_p).sum() / max(1, len(log_p))
            return {"labeled": cross_entropy(logits[:labeled], batch.labels), "entropy": self.weight * entropy}

        return Goal(batch.labeled + batch.weak, terms)


class Confident(PseudoLabeling):
    def weigh(self, probabilities, rows, context):
        return probabilities.amax(1) / context.memory.running_mean("mean", probabilities.max(), 1.0, 0.5)


class Means(FeatureMatching):
    def distance(self, first, second):
        return (first.mean(0) - second.mean(0)).square().sum()


@pytest.fixture
def everything():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_, **__: None)  # pydantic's, of fields that shadow what came later

        class Everything(Objective):
            uses_unlabeled = needs_strong_views = needs_features = True

            kind: str = "ramp"
            schedule: str = "linear"

            def objection(self, method, settings):
                return "No rule, please." if method.objective is self and method.rule else None

            def goal(self, batch, clean, context):
                noise = torch.rand((), generator=torch.Generator().manual_seed(context.seed))
                context.memory["last"], labeled = clean.constant, len(batch.labels)

                def terms(outputs):
                    logits, features = outputs.tensor_split([10], dim=1)
                    size = context.step * noise * features.square().mean()
                    return {"labeled": cross_entropy(logits[:labeled], batch.labels), "size": size}

                return Goal(batch.labeled + batch.strong, terms)

    return Everything


def test_an_undecided_prediction_costs_the_log_of_the_number_of_classes():
    batch = Batch([torch.zeros(1)], torch.tensor([0]), [torch.zeros(2)], [], torch.arange(2))
    logits = torch.tensor([[0.0, 0, 0], [5, 5, 5], [99, 0, 0]])
    terms = EntMin(weight=2.0).goal(batch, None, None).terms(logits)
    assert math.isclose(terms["entropy"], 2 * (math.log(3) + 0) / 2, rel_tol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "term"),
    [
        (("ssl/digits", "method=entmin", "entmin.weight=0.3"), "entropy"),
        ((*DOMAINS, "method=entmin+asam+iam+sft"), "entropy"),
        (("ssl/digits", "method=confident+sam"), "unlabeled"),
        ((*DOMAINS, "method=means+iam"), "penalty"),
        (("ssl/digits", "method=everything", "everything.schedule=cosine"), "size"),
    ],
)
def test_an_objective_in_the_registry_trains(arguments, term, everything, monkeypatch, tmp_path):
    for part in (EntMin, Confident, Means, everything):
        monkeypatch.setitem(PARTS, part.__name__.lower(), part)
    lowland.train(*arguments, *SMALL, out=tmp_path)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert min(last["loss/labeled"], last[f"loss/{term}"]) > 0
    with pytest.raises(ValueError, match="No rule, please"):
        lowland.train("ssl/digits", "method=everything+sam")


def test_the_python_api(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("seven.png", "two.png"):
        Image.new("L", (28, 28)).save(name)
    assert 0 <= lowland.train("ssl/digits", *SMALL, out="runs/a").accuracy <= 1
    model = refiner = lowland.load("runs/a")
    for label, confidence in model.predict(["seven.png", "two.png"]):
        assert label in model.classes
        assert confidence >= 0.1

    images, unlabeled, labels = model.prepare(["seven.png", "two.png"]), torch.rand(4, 1, 8, 8), torch.tensor([7, 2])
    loss = cross_entropy(model(images), labels) + lowland.local_inconsistency(model, unlabeled, rho=0.1, steps=1)
    soft = lowland.project_labels(refiner(images).softmax(1), labels, alpha=10.0)
    refiner_loss = lowland.projection_cross_entropy(refiner(images), labels, alpha=10.0)
    (loss + refiner_loss).backward()
    assert soft.argmax(1).tolist() == [7, 2]
    assert all(weight.grad is not None for weight in model.parameters())
