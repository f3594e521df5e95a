"""Small parts, written as a user would, that between them use all that a part can."""

from torch import nn
from torch.nn.functional import cross_entropy, normalize

from lowland.common.context import Shifts
from lowland.common.engine.average import Average
from lowland.common.engine.network import unit
from lowland.common.methods.closure import Penalty
from lowland.common.methods.kinds import Averaging, Regularizer, Rule
from lowland.common.objective import AuxiliaryLoss, Goal, LogitAdjustment
from lowland.models.layers import FEATURES


class EntMin(AuxiliaryLoss):
    uses_unlabeled = True

    weight: float = 0.3

    def goal(self, batch, clean, context):
        def terms(logits):
            return {"penalty": -self.weight * (logits.softmax(1) * logits.log_softmax(1)).sum() / max(1, len(logits))}

        return Goal(batch.weak, terms)


class Reversal(AuxiliaryLoss):
    """A module with statistics and dropout, on features, behind a reversal that grows with the step."""

    static = True
    needs_features = True
    compares_domains = True

    lr_factor: float = 2.0
    dropout: float = 0.2

    def build(self, network, counts):
        hidden = [nn.Linear(network.features, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(self.dropout)]
        return nn.Sequential(*hidden, nn.Linear(6, counts.domains)), self.lr_factor

    def schedule(self, step, seed, counts):
        return {"reversal": (step + 1) / counts.steps, "domains": list(range(counts.domains))}, None

    def goal(self, batch, clean, context):
        def terms(outputs):
            features, domains = outputs[:, context.counts.classes :], context.scalars["domains"]
            backwards = features.detach() - context.scalars["reversal"] * (features - features.detach())
            truth = domains[:, None].expand(-1, len(features) // len(domains)).flatten()
            return {"domain": cross_entropy(context.module(backwards), truth)}

        return Goal(batch.labeled, terms)


class Teacher(AuxiliaryLoss):
    static = True
    needs_strong_views = True
    needs_weights = ("ema",)

    def goal(self, batch, clean, context):
        targets = context.forward(batch.weak, "ema").constant.softmax(1)
        return Goal(batch.strong, lambda logits: {"consistency": 10 * (logits.softmax(1) - targets).square().mean()})


class Drift(AuxiliaryLoss):
    """A layer's output, against that of the first weights, through a module."""

    static = True
    needs_weights = ("initial",)

    layer: str = "1"

    def build(self, network, counts):
        channels = network.shape_of(self.layer)[0]
        return nn.Linear(channels, channels), 10.0

    def goal(self, batch, clean, context):
        (first,) = context.forward(batch.labeled, "initial").outputs([self.layer])

        def terms(logits, now):
            return {"drift": (context.module(now.movedim(1, -1)) - first.movedim(1, -1)).square().mean()}

        return Goal(batch.labeled, terms, layers=[self.layer])


class Prior(LogitAdjustment):
    """Takes out the running mean prediction."""

    static = True

    tau: float = 2.0

    def shifts(self, batch, clean, context):
        prior = context.memory.running_mean("prior", clean.constant.softmax(1).mean(0), 1 / context.counts.classes, 0.5)
        return Shifts(self.tau * prior.log(), -self.tau * prior.log(), 2 * self.tau * prior.log())


class Nudge(AuxiliaryLoss):
    static = True
    needs_strong_views = True

    def goal(self, batch, clean, context):
        targets = context.forward(batch.weak).constant.argmax(1)
        slopes = context.forward(batch.weak).input_gradient(lambda logits: cross_entropy(logits, targets))
        views = [x + normalize(slope.flatten(1)).view_as(x) for x, slope in zip(batch.weak, slopes, strict=True)]
        return Goal(views, lambda logits: {"adversarial": cross_entropy(logits, targets)})


class Bank(AuxiliaryLoss):
    """Remembers each labeled image's features, and draws them towards the last ones."""

    static = True
    needs_features = True

    def goal(self, batch, clean, context):
        features = clean.outputs([FEATURES])[0][: len(batch.labels)]
        if "bank" not in context.memory:
            context.memory["bank"] = features.new_zeros(context.counts.rows, features.shape[1])
        bank = context.memory["bank"]
        last = bank[batch.labeled_rows]
        bank[batch.labeled_rows] = features
        classes = context.counts.classes
        return Goal(batch.labeled, lambda outputs: {"pull": (outputs[:, classes:] - last).square().mean()})


class LabeledSam(Rule):
    """Climbs the supervised term alone, and averages the gradients of the whole loss here and there."""

    def gradient(self, closure, context):
        here, there = closure.gradient(), closure.gradient(0.1 * unit(closure.ascent_grad(terms=["labeled"])))
        return (here + there) / 2


class LogitDecay(Regularizer):
    def penalty(self, clean, context):
        return Penalty(0.5, clean.logits.square().mean())


class L2(AuxiliaryLoss):
    """Reads the weights themselves, and adds noise to the images."""

    static = True

    def goal(self, batch, clean, context):
        def terms(logits):
            weights = context.network.weights.values()
            return {"l2": 0.1 * sum(weight.square().sum() for weight in weights), "noisy": logits.square().mean()}

        return Goal([view + context.randn_like(view, str(index)) for index, view in enumerate(batch.labeled)], terms)


class Mean(Average):
    def update(self, scalars):
        self.move(scalars["share"])


class Swa(Averaging):
    static = True

    def schedule(self, step, seed, counts):
        return {"share": 1 / (step + 1)}, None

    def start(self, model):
        return Mean(model)


OWN = {"entmin": EntMin, "reversal": Reversal, "teacher": Teacher, "drift": Drift, "prior": Prior, "nudge": Nudge}
OWN |= {"bank": Bank, "labeled-sam": LabeledSam, "decay": LogitDecay, "swa": Swa, "l2": L2}
