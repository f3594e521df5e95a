"""Watches the size of IAM's penalty, since the same ρ does nothing to one network and flattens another."""

import math

from lowland.common.utils.console import warn_once
from lowland.common.utils.meter import Metrics

LEAST_SHARE, MOST_SHARE = 0.01, 10
FITTED_LOSS = 0.1  # few labels soon have a loss near 0, which any penalty exceeds
NEAR_CHANCE = 0.9  # a penalty that flattens the network keeps the loss high, and so its own share low
RISING_SHORTFALL = 1 / 3  # S is under half of what iam.rho=auto steers it to, so ρ is still rising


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
