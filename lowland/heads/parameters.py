"""The constants that decide a head. `docs/heads.md` says what each does.

They were chosen on validation images of CIFAR-10, Fashion-MNIST, Caltech-101, coffee leaves and solar cells.
"""

from dataclasses import dataclass


@dataclass(eq=False, repr=False, kw_only=True)
class HeadParameters:
    # The probe's penalty is `penalty` / n plus a floor. With `many_labels`, validation rows choose among the floors.
    penalty: float = 0.1
    penalty_floors: tuple[float, ...] = (3e-4, 3e-5, 3e-6)
    many_labels: int = 1000
    # The neighbor graph, and how far a covariance is shrunk toward a sphere.
    neighbors: int = 10
    smoothing: float = 0.9
    smoothing_steps: int = 10
    shrinkage: float = 0.3
    # The names: a class is in the pool if it keeps this share of its images when neighbors correct the guesses.
    min_kept: float = 0.3
    names_shrinkage: float = 0.1
    # The blend. A prior is the log-odds that the labels must give for the pool, the names, or one backbone alone.
    inverse_temperatures: tuple[float, ...] = (0.25, 0.5, 1, 2, 3, 4, 6, 8, 12)
    label_noise: float = 0.02
    pool_prior: float = 3.0
    names_prior: float = 2.0
    backbone_prior: float = 4.0
    # The folds. A fold's fit takes the larger of the two samples of unlabeled rows.
    folds: int = 5
    max_domain_folds: int = 10
    fold_sample: int = 2000
    fold_sample_per_class: int = 50
    # What ties a row to the classes: its cosines with the nearest anchor, and its name's lead over general words.
    anchors_per_name: int = 4
    max_anchors: int = 2000
    min_graph_cosine: float = 0.6
    min_raw_cosine: float = 0.5
    min_cosine_product: float = 0.45
    clear_lead: float = 1.5
    # When a pool has junk, and how the logit of `other` is fitted.
    min_junk: float = 0.02
    min_junk_without_labels: float = 0.1
    max_junk: float = 0.75
    junk_significance: float = 0.1
    min_labels_for_outliers: int = 10
    outlier_margin: float = 0.1
    other_margin: float = 2.0
    other_shrinkage: float = 0.3


DEFAULTS = HeadParameters()
