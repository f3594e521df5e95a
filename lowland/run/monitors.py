"""Warns from the log's lines that the pseudo-labels have collapsed, or that IAM's penalty has the wrong size."""

import math
from typing import Any

import numpy as np

from lowland.utils.messages import warn_once
from lowland.utils.meter import Metrics

IMAGES = 1000  # a line with fewer is blended with those before it
EARLY_STEPS = 1000  # in which the first pseudo-labels of a healthy run often share a class
FEW, SOME, MANY = 0.01, 0.05, 0.25  # accepted shares of the unlabeled images
LOST, SHUT_OUT = 1 / 4, 1 / 10
LEAST_SHARE, MOST_SHARE = 0.01, 10
FITTED_LOSS = 0.1  # few labels soon have a loss near 0, which any penalty exceeds
NEAR_CHANCE = 0.9  # a penalty that flattens the network keeps the loss high, and so its own share low
RISING_SHORTFALL = 1 / 3  # S is under half of what iam.rho=auto steers it to, so ρ is still rising


class CollapseMonitor:
    def __init__(self, classes: list[str], commonest_share: float, steps: int, images_per_step: int) -> None:
        """`commonest_share` is the largest share that any class is known to have. The images are the unlabeled ones."""
        self.classes = classes
        self.limit = (1 + commonest_share) / 2
        self.steps = steps
        self.images_per_step = images_per_step
        self.collapsed = False
        """As of the last line."""
        self._done = 0
        # By class, as shares of all unlabeled images. `_peak` is the most that was ever accepted of the other classes.
        self._guessed, self._accepted, self._peak = np.zeros((3, len(classes)))
        self._warned: set[str] = set()

    def check(self, metrics: Metrics, done: int) -> None:
        """Takes in the line after `done` steps, and warns once for each fault."""
        if "pseudo_labels/guesses" not in metrics:
            return
        self._blend(metrics, done)
        if metrics["pseudo_labels/accepted"] == 0 and done >= self.steps / 2:
            idle = "No pseudo-label is being accepted, so the unlabeled loss is zero."
            warn_once(self._warned, "idle", f"{idle} Train for longer, or lower the objective's threshold.")
        top, accepted = int(self._accepted.argmax()), self._accepted.sum()
        if accepted < FEW or done < min(EARLY_STEPS, self.steps / 2):  # no sign of a collapse, nor of a recovery
            return
        share = self._accepted[top] / accepted
        self.collapsed = bool(share > self.limit and self._is_collapse(top, metrics))
        if self.collapsed:
            message = (
                f"The pseudo-labels have collapsed by step {done:,}: {accepted:.0%} of the unlabeled images are "
                f"accepted, and {share:.0%} of those as '{self.classes[top]}'. Lower optimizer.lr, weaken any penalty, "
                "or label more images."
            )
            warn_once(self._warned, "collapse", message)

    def state_dict(self) -> dict[str, Any]:
        shares = np.stack([self._guessed, self._accepted, self._peak]).tolist()
        return {"collapsed": self.collapsed, "done": self._done, "shares": shares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.collapsed, self._done = state["collapsed"], state["done"]
        self._guessed, self._accepted, self._peak = np.array(state["shares"])

    def _blend(self, metrics: Metrics, done: int) -> None:
        remembered_steps = min(done, IMAGES / self.images_per_step)
        weight, self._done = min(1, (done - self._done) / remembered_steps), done
        accepted = metrics["pseudo_labels/accepted"] * np.array(metrics.get("pseudo_labels/classes", 0))
        self._guessed += weight * (np.array(metrics["pseudo_labels/guesses"]) - self._guessed)
        self._accepted += weight * (accepted - self._accepted)
        self._peak = np.maximum(self._peak, self._accepted.sum() - self._accepted)

    def _is_collapse(self, top: int, metrics: Metrics) -> bool:
        """Tells a collapse onto the class `top` from an uneven pool, and from a run that is slow to start."""
        own, guessed, peak = self._accepted[top], self._guessed[top], self._peak[top]
        others, others_guessed = self._accepted.sum() - own, self._guessed.sum() - guessed
        # In an uneven pool the rare classes are seldom guessed, but those guesses are accepted too.
        shut_out = others * guessed < SHUT_OUT * own * others_guessed
        lost = peak >= SOME and others < LOST * peak
        late = self._done >= max(EARLY_STEPS, self.steps / 2)
        wrong = self._is_wrong(top, metrics)
        return bool(((shut_out or wrong) and (lost or late)) or (wrong and own + others >= MANY))

    def _is_wrong(self, top: int, metrics: Metrics) -> bool:
        """Whether labels show that `top` takes too many images: the hidden labels, or else the held-out ones."""
        if "pseudo_labels/accuracy" in metrics:
            return bool(metrics["pseudo_labels/accuracy"] < self.limit)
        return any(shares[top] > self.limit for name, shares in metrics.items() if name.startswith("predictions/"))


class PenaltyMonitor:
    def __init__(self, classes: int) -> None:
        self._loss_at_chance = math.log(classes)
        self._warned: set[str] = set()

    def check(self, metrics: Metrics, progress: float) -> None:
        """Warns once. `progress` is the share of the run that is done: S is small until the model has begun to fit."""
        if not (penalty := metrics.get("loss/iam")) or not (loss := abs(metrics["loss/total"] - penalty)):
            return
        auto, late = "inconsistency/rho" in metrics, progress >= 0.5
        if auto and metrics["inconsistency/shortfall"] > RISING_SHORTFALL and penalty < LEAST_SHARE * loss:
            return
        if metrics.get("inconsistency/beta", 1) < 1:  # iam.beta=auto has set its size
            return
        if late and penalty < LEAST_SHARE * loss:
            fault = f"under {LEAST_SHARE:.0%} of the loss, which is too small to matter. Raise"
        elif penalty > MOST_SHARE * loss and loss > FITTED_LOSS:
            fault = f"{penalty / loss:,.0f} times the loss, so it may swamp the labels. Lower"
        elif late and metrics.get("loss/labeled", 0) > NEAR_CHANCE * self._loss_at_chance:
            fault = f"{penalty:.2g} and the labeled loss is still at chance, so it may swamp the labels. Lower"
        else:
            return
        change = "iam.beta" if auto else "iam.rho or iam.beta, or set iam.rho=auto"
        warn_once(self._warned, "size", f"IAM's penalty is {fault} {change}.")
