"""The public data sets whose published splits are kept, copies and all, so that figures compare with papers'."""

from typing import NamedTuple

from lowland.data.settings import DataSettings
from lowland.data.sources.digits import BUILT_IN
from lowland.data.table import ImageTable


class Benchmark(NamedTuple):
    domains: list[str]
    """In DomainBed's order."""
    images: int
    classes: int
    common_names: bool = False
    """Whether other data may well have such domains, so that the set's own name must match too."""


BENCHMARKS = {
    "PACS": Benchmark(["art_painting", "cartoon", "photo", "sketch"], 9_991, 7),
    "VLCS": Benchmark(["Caltech101", "LabelMe", "SUN09", "VOC2007"], 10_729, 5),
    "OfficeHome": Benchmark(["Art", "Clipart", "Product", "Real World"], 15_588, 65),
    "TerraIncognita": Benchmark(["location_100", "location_38", "location_43", "location_46"], 24_788, 10),
    "DomainNet": Benchmark(["clipart", "infograph", "painting", "quickdraw", "real", "sketch"], 586_575, 345),
    "RotatedMNIST": Benchmark(["0", "15", "30", "45", "60", "75"], 70_000, 10, common_names=True),
    "ColoredMNIST": Benchmark(["+90%", "+80%", "-90%"], 70_000, 2),
}
SIZES = {
    "CIFAR-10": (50_000, 10_000, 10),
    "CIFAR-100": (50_000, 10_000, 100),
    "SVHN": (73_257, 26_032, 10),
    "STL-10": (5_000, 8_000, 10),
    "MNIST and Fashion-MNIST": (60_000, 10_000, 10),
    "ImageNet": (1_281_167, 50_000, 1_000),
}
"""The training images, the held-out images and the classes, by which any copy of such a set is known."""


def recognize(table: ImageTable, domains: list[str]) -> str | None:
    """Returns the name of DomainBed's set that has these domains, if the table is one of those sets."""
    for name, benchmark in BENCHMARKS.items():
        if sorted(benchmark.domains) == domains and (table.name == name or not benchmark.common_names):
            return name
    return None


def is_benchmark(table: ImageTable, data: DataSettings) -> bool:
    """Whether the table is the built-in digits, a set in SIZES or, where it is split by domain, one of DomainBed's."""
    if data.source in BUILT_IN:
        return True
    if data.usual_layout == "domain/class":
        return bool(recognize(table, table.domain_names))
    return (len(table.rows("train")), len(table.rows("val", "test")), len(table.classes)) in SIZES.values()
