"""The constants that decide a head.

`python -m scripts.benchmark.photos --vary` shows what other values give, on sets that had no part in the choice.
"""

from dataclasses import dataclass


@dataclass(eq=False, repr=False, kw_only=True)
class HeadParameters:
    # The probe's penalty is `penalty` / n plus a floor. With `many_labels`, validation rows choose among the floors.
    penalty: float = 0.1
    penalty_floors: tuple[float, ...] = (3e-4, 3e-5, 3e-6)
    many_labels: int = 1000
    # The pool: its principal components, its neighbor graph, and how far a covariance is shrunk toward a sphere.
    components: int = 64
    neighbors: int = 10
    smoothing: float = 0.9
    shrinkage: float = 0.3
    # The ridge regression of `auto` has this over n in place of `penalty`.
    ridge_penalty: float = 0.3
    # The share of each name's mean logit over the pool that is taken for a bias.
    names_bias: float = 0.5
    # The log-odds that the labels must give for one block of features alone, and for the names.
    block_prior: float = 2.0
    names_prior: float = 2.0
    # When a row is strange, by its looks or by its names' logits, and the share of such rows that shows junk.
    min_closeness: float = 0.2
    names_fall: float = 6.0
    names_fall_alone: float = 7.0
    min_junk: float = 0.05
    folds: int = 5


DEFAULTS = HeadParameters()
