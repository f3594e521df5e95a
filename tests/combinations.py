"""Which methods the tests run: a few that cover the kinds, more that cover all pairs, and the full product."""

from collections import deque
from functools import cache
from itertools import combinations, islice, product

from lowland.common.part import KINDS, STACKING
from lowland.run.recipes import load_recipe
from lowland.run.registry import PARTS
from lowland.utils.messages import InputError
from tests.helpers import tiny


@cache
def slots():
    """Each kind is one slot, and each part that stacks is one of its own. None leaves a slot empty."""
    of_kind = {kind: [name for name in PARTS if PARTS[name].kind == kind] for kind in KINDS}
    single = [[None] * (kind != "objective") + names for kind, names in of_kind.items() if kind not in STACKING]
    return single + [[None, name] for kind in STACKING for name in of_kind[kind]]


def method_of(choices):
    return "+".join(name for _, name in sorted(choices) if name) or "erm"


@cache
def parts_in(task, method):
    """With those that it implies, or None where it is refused."""
    try:
        (recipe := load_recipe(*tiny(task, method))).require_no_objection()
        return set(recipe.parts)
    except InputError:
        return None


def is_valid(task, choices):
    """Each choice is (a slot's index, its part). A slot that is to stay empty must not get an implied part."""
    parts = parts_in(task, method_of(choices))
    return parts is not None and not any(parts & set(slots()[slot]) for slot, name in choices if name is None)


def all_choices():
    return [(slot, name) for slot, names in enumerate(slots()) for name in names]


@cache
def pairwise_methods(task):
    """Returns methods that have, between them, every valid pair of parts."""
    pairs = [pair for pair in combinations(all_choices(), 2) if pair[0][0] != pair[1][0]]
    return methods_covering(task, [pair for pair in pairs if is_valid(task, pair)])


@cache
def kindwise_methods(task):
    """Returns methods in which every part meets some part of each kind that it can meet."""
    named, pairs = [(slot, name) for slot, name in all_choices() if name], []
    for (index, choice), kind in product(enumerate(named), KINDS):
        others = deque((slot, name) for slot, name in named if slot != choice[0] and PARTS[name].kind == kind)
        others.rotate(index)  # so that the partners vary
        pairs += islice(((choice, other) for other in others if is_valid(task, (choice, other))), 1)
    return methods_covering(task, pairs)


def methods_covering(task, pairs):
    """Starts each method from a pair that is left, and fills each other slot with what covers the most."""
    left, methods = dict.fromkeys(map(frozenset, pairs)), []
    while left:
        chosen = list(next(iter(left)))
        for slot, names in enumerate(slots()):
            if slot not in dict(chosen):
                options = [(slot, name) for name in names]
                options.sort(key=lambda option: -sum(frozenset([option, other]) in left for other in chosen))
                chosen.append(next(option for option in options if is_valid(task, [*chosen, option])))
        for pair in combinations(chosen, 2):
            left.pop(frozenset(pair), None)
        methods.append(method_of(chosen))
    return methods


def product_methods(task, objective):
    """One part, or none, of each other kind."""
    of_kind = [[name for name in PARTS if PARTS[name].kind == kind] + [None] for kind in KINDS[1:]]
    methods = ("+".join(filter(None, names)) for names in product([objective], *of_kind))
    return (method for method in methods if parts_in(task, method) == set(method.split("+")))
