"""Finds the images of a pool that are of no class, and adds the class `other` to a head."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lowland.heads.linear import linear, regressed
from lowland.heads.parameters import DEFAULTS, HeadParameters

GENERAL_WORDS = ["thing", "object", "animal", "vehicle", "person", "plant", "food", "building", "landscape", "tool"]
GENERAL_WORDS += ["machine", "document", "drawing", "device", "toy", "furniture", "clothing", "instrument", "pattern"]
"""An image that one of these describes better than any class's name does may be of no class."""


def nearest_cosine(points: Tensor, anchors: Tensor) -> Tensor:
    """Returns each row's largest cosine with any other row among the `anchors`, which are indices."""
    units = normalize(points)
    best = units.new_full((len(units),), -1)
    for some in anchors.split(256) if len(anchors) else ():
        cosines = units @ units[some].T
        cosines[some, torch.arange(len(some), device=some.device)] = -1
        best = best.maximum(cosines.amax(1))
    return best


class Ties(NamedTuple):
    """What ties each image to the classes."""

    graph: Tensor
    """The cosine with the nearest image of a class, by the smoothed features."""
    raw: Tensor
    """The least such cosine by any backbone's own features. Another camera moves these less than the smoothed ones."""
    lead: Tensor
    """The lead of the best class's name over the general words. With no names, the lead is -∞."""

    @classmethod
    def of(cls, blocks: list[Tensor], points: Tensor, anchors: Tensor, lead: Tensor) -> Self:
        """Takes each backbone's features, the smoothed ones, and the rows that are known to be of a class."""
        raw = torch.stack([nearest_cosine(block, anchors) for block in blocks]).amin(0)
        return cls(nearest_cosine(points, anchors), raw, lead)

    def strange(self, params: HeadParameters) -> Tensor:
        """Returns a mask of the images that nothing ties to a class."""
        return (self.graph < params.min_graph_cosine) & (self.raw < params.min_raw_cosine) & (self.lead < 0)

    def loose(self, params: HeadParameters) -> Tensor:
        """Returns a wider mask, for a pool that is known to have junk. An odd image may cling to a class's cluster."""
        closeness = self.graph.clamp(min=0) * self.raw / self.raw[~self.strange(params)].median()
        return (
            (closeness < params.min_cosine_product)
            & (self.raw < params.min_raw_cosine)
            & (self.lead < params.clear_lead)
        )


def is_junk(among_unlabeled: Tensor, among_labeled: Tensor, params: HeadParameters) -> bool:
    """Whether so many unlabeled images are strange that they are not just the classes' odd ones.

    The labeled images show how often an image of a class is strange. A pool that is nearly all strange is another
    domain, and no junk.
    """
    from scipy.special import bdtr  # the binomial distribution; it takes a second to import

    share, count, labels = among_unlabeled.float().mean().item(), int(among_labeled.sum()), len(among_labeled)
    if not (params.min_junk if labels else params.min_junk_without_labels) <= share <= params.max_junk:
        return False
    return not labels or (count <= share * labels / 3 and bdtr(count, labels, share) < params.junk_significance)


def outliers(
    features: Tensor, guesses: Tensor, is_other: Tensor, labeled: Tensor, params: HeadParameters = DEFAULTS
) -> Tensor:
    """Returns a mask of the images that are no nearer to a class's mean than junk is.

    An image that is alone of its kind has neighbors only in some class, so the graph takes it for one of that class.
    """
    units, present = normalize(features - features.mean(0)), guesses[~is_other].unique()
    members = (guesses == present[:, None]) & ~is_other
    cosines, nearest = (units @ normalize(members.float() @ units).T).max(1)
    usual = torch.stack([cosines[own].median() for own in members])[nearest]
    of_junk = cosines[is_other].median()
    # The closeness is 0 for typical junk, and 1 for a typical member.
    closeness = (cosines - of_junk) / (usual - of_junk).clamp(min=1e-6)
    # A broad class has members that lie far out, and the labeled ones show how far.
    return closeness < (closeness[labeled].min() - params.outlier_margin).clamp(max=0.5)


def with_other(head: nn.Linear, features: Tensor, is_other: Tensor, params: HeadParameters) -> nn.Linear:
    """Adds a last logit, which is fitted to lie above the best class's where `is_other`, and below it elsewhere."""
    targets = head(features).amax(1) + params.other_margin * (2 * is_other - 1)
    shares = 1 / is_other.long().bincount(minlength=2)[is_other.long()]
    other = regressed(features, targets[:, None], shares, params.other_shrinkage)
    return linear(torch.cat([head.weight, other.weight]), torch.cat([head.bias, other.bias]))
