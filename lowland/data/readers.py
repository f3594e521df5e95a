"""Finds the reader for a location that a recipe names."""

from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from lowland.data.settings import ON_THE_HUB, DataSettings, is_path
from lowland.data.sources import sheets
from lowland.data.sources.arrays import from_npz, from_torchvision
from lowland.data.sources.base import Categories, Source
from lowland.data.sources.columns import ReaderOptions
from lowland.data.sources.digits import BUILT_IN, made_from
from lowland.data.sources.folders import ARCHIVES, FolderReader, archive_refusal
from lowland.data.sources.listing import Account, walk
from lowland.data.sources.manifest import from_manifest
from lowland.data.sources.names import without_no_label
from lowland.data.sources.python import from_python
from lowland.utils.files import require_no_lfs_pointer
from lowland.utils.messages import InputError, suggest
from lowland.utils.user_code import NOTHING, PYTHON, Passed, passed_object

FILES = (*sheets.SUFFIXES, ".npz", ".parquet")
STL10 = "airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"
CLASS_NAMES = {"stl10": {str(number): word for number, word in enumerate(STL10, 1)}, "cifar100": {"cra": "crab"}}
"""Where the hub has a number for a class's name, or misspells it."""


def read_source(
    location: str, data: DataSettings, account: Account, passed: Passed = NOTHING, labeled: bool = True
) -> Source:
    if data.make and location == data.source:
        plain = data.model_copy(update={"make": None, "layout": "class"})
        return made_from(read_source(location, plain, account, passed), data.make, location)
    classes = list(data.words) if location == data.source else []
    reading = ReaderOptions(data.columns, data.group, data.pixel_range, labeled, account, classes)
    source = _read(location, data, reading, passed)
    if not (labeled and account.strict):
        return source
    return {name: replace(each, labels=without_no_label(each.labels, data.no_label)) for name, each in source.items()}


def _read(location: str, data: DataSettings, reading: ReaderOptions, passed: Passed) -> Source:
    if location in BUILT_IN:
        return BUILT_IN[location]()
    if location.startswith(PYTHON):
        return from_python(passed_object(location, passed), reading)
    if not is_path(location):
        from lowland.data.sources.huggingface import from_tables, hub_tables  # it takes seconds to import

        name = ON_THE_HUB.get(location) or location.removeprefix("hf:")
        source = from_tables(hub_tables(name), name, reading)
        if (words := CLASS_NAMES.get(location)) and reading.account.strict:
            source = {split: replace(each, labels=_renamed(each.labels, words)) for split, each in source.items()}
        return {split: replace(each, gray=location == "fashion-mnist") for split, each in source.items()}

    path = Path(location)
    suffix = path.suffix.lower() if path.is_file() else None
    if suffix is not None and ARCHIVES.fullmatch(path.name.lower()):
        raise InputError(archive_refusal(path))
    if suffix is not None and suffix not in FILES:
        raise InputError(f"{path} is no manifest ({', '.join(FILES)}). Name one, or a folder.")
    if not path.exists():
        siblings = [other.name for other in path.parent.glob("*") if other.is_dir() or other.suffix in FILES]
        raise InputError(
            f"There is no folder or file {path}. Give a folder, a manifest, hf:OWNER/NAME, or a known name. "
            f"{suggest(path.name, get_close_matches(path.name, siblings) or [*BUILT_IN, *ON_THE_HUB])}"
        )
    if suffix:
        require_no_lfs_pointer(path)
    if suffix in sheets.SUFFIXES or (suffix == ".parquet" and _lists_paths(path)):
        return from_manifest(path, reading)
    if suffix == ".npz":
        return from_npz(path, reading)
    if found := from_torchvision(path):
        return found
    if suffix == ".parquet" or _is_parquet_folder(path, reading.account):
        from lowland.data.sources.huggingface import from_tables, parquet_tables

        return from_tables(parquet_tables(path), str(path), reading)
    # Where the task's own layout is named, that can only be to say that the folders count.
    trusts_folders = data.layout == data.usual_layout
    return FolderReader(data.layout or data.usual_layout, data.layout is not None, trusts_folders, reading).read(path)


def _renamed(labels: Categories, words: dict[str, str]) -> Categories:
    return Categories.named([words.get(name, name) for name in labels.texts()])


def _is_parquet_folder(folder: Path, account: Account) -> bool:
    """Whether its images lie in parquet files. One that only lists images, or holds other things, is a table."""
    files = [*folder.glob("*.parquet"), *folder.glob("*/*.parquet")]
    if not account.strict:
        return bool(files)
    if not (shards := [path for path in files if not _lists_paths(path)]):
        return False
    if sum(len(names) for _, names in walk(folder, Account(strict=False))) > len(shards):
        account.doubt(f"{folder} has both image files and images in {shards[0]}. Name that file, or move it away.")
    return True


def _lists_paths(parquet: Path) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with suppress(pa.ArrowException, OSError):  # the reader of images says what is wrong with it
        return not any(map(sheets.holds_files, pq.read_schema(parquet).types))
    return False
