"""Tables and archives in a folder of images, which may say that the images are other than the folders do."""

import re
import tarfile
import zipfile
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from lowland.common.data.decoding import image_suffixes
from lowland.common.data.sources.account import NO_IMAGE, Account
from lowland.common.data.sources.aliases import split_named
from lowland.common.data.sources.base import Source
from lowland.common.data.sources.columns import Reading
from lowland.common.data.sources.manifest import from_manifest
from lowland.common.data.sources.sheets import SUFFIXES
from lowland.common.utils.console import quietly
from lowland.common.utils.errors import InputError

ARCHIVES = re.compile(r".*\.(zip|tar|tgz|tar\.\w+|7z|rar|tfrecords?(-\d+-of-\d+)?|rec|arrow|mds|beton|h5|hdf5|l?mdb)")
MAYBE_NO_IMAGES = (".h5", ".hdf5", ".mdb", ".arrow")  # as often a model or a database
UNREAD_TABLES = (".xls", ".ods", ".numbers", ".csv.gz", ".tsv.gz", ".json.gz", ".jsonl.gz")
MOST_TABLES, BYTES_TO_SEARCH = 100, 2**20


def archive_refusal(path: Path) -> str:
    return f"{path} is an archive or a shard, and its images are not read. Unpack it into a folder, or move it away."


def require_unpacked(root: Path, account: Account) -> None:
    """Refuses an archive, unless it has been unpacked here or holds no images."""
    if archives := [path for path in _unread(root, account) if ARCHIVES.fullmatch(path.name.lower())]:
        present = {(path.name, path.stat().st_size) for path in map(Path, account.images) if path.exists()}
        for path in archives:
            if (held := _first_images(path)) is not None:
                is_harmless = present.issuperset(held)
            else:
                is_harmless = path.with_suffix("").is_dir() or (bool(present) and path.suffix in MAYBE_NO_IMAGES)
            if not is_harmless:
                account.doubt(archive_refusal(path))


def require_agreeing_tables(root: Path, source: Source, reading: Reading, otherwise: str) -> None:
    """Refuses a table that gives the images labels, splits or origins that their folders do not."""
    listed = {
        each.images.name(row): (split, label)
        for split, each in source.items()
        for row, label in enumerate(each.labels.texts())
    }
    unread = _unread(root, reading.account)
    if other := next((path for path in unread if path.name.lower().endswith(UNREAD_TABLES)), None):
        reading.account.doubt(
            f"{other} is a table in a form that is not read. Save it as CSV or, to go by the folders, {otherwise}."
        )
    tables = [path for path in unread if path.suffix.lower() in (*SUFFIXES, ".parquet")]
    stems = {Path(path).stem for path in reading.account.images} if tables else set()
    for path in islice((path for path in tables if path.stem not in stems), MOST_TABLES):  # not one image's own
        if news := _news_in(path, listed, reading):
            reading.account.doubt(
                f"{path} {news}. To go by that table, set data.source={path}. To go by the folders, {otherwise}."
            )


def _unread(root: Path, account: Account) -> list[Path]:
    unread = (path for path, reason in account.left_out.items() if reason == NO_IMAGE and path.is_relative_to(root))
    return sorted(filter(Path.is_file, set(unread) - account.tables), key=lambda path: (len(path.parts), path))


def _first_images(archive: Path) -> list[tuple[str, int]] | None:
    """Returns the name and the size of some of its images, or None if it cannot be looked into."""
    with suppress(OSError, zipfile.BadZipFile, tarfile.TarError, EOFError):
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                sizes = {each.filename: each.file_size for each in zipped.infolist()}
        else:
            with tarfile.open(archive) as tarred:
                sizes = {each.name: each.size for each in islice(tarred, 50)}
        images = (name for name in sizes if Path(name).suffix.lower() in image_suffixes())
        return [(Path(name).name, sizes[name]) for name in images if not re.search(r"(^|/)(\.[^/]|__MACOSX)", name)]
    return None


def _news_in(table: Path, listed: dict[str, tuple[str, str]], reading: Reading) -> str | None:
    """Says what a table knows of the `listed` images, each with its split and label, that the folders do not."""
    says_split = next(filter(None, map(split_named, re.split(r"[\W_]+", table.stem))), None)
    try:
        with quietly():
            source = from_manifest(table, replace(reading, account=Account(judges=False)))
    except InputError:
        names = {Path(path).name for path in listed}
        with table.open("rb") as file:
            words = re.split(r"[,;\t\"'\n\r/\\|]| (?=\d)", file.read(BYTES_TO_SEARCH).decode(errors="replace"))
        return "names these images, in a form that is not read" if len(names.intersection(words)) > 1 else None
    pairs = set()
    for split, each in source.items():
        for row, label in enumerate(each.labels.texts()):
            if own := listed.get(each.images.name(row)):
                said = split if source.keys() != {"train"} else says_split or own[0]
                if said != own[0] and (said != "train" or len(source) > 1):
                    return f"puts {each.images.name(row)} among the {said} images"
                if each.groups:
                    return f"has the column '{next(iter(each.groups))}', whose images must stay together"
                if label:
                    pairs.add((label, own[1]))
    theirs, ours = ({pair[side] for pair in pairs} for side in (0, 1))
    is_renaming = len(pairs) == len(theirs) == len(ours) and all(a == b or a not in ours for a, b in pairs)
    return None if is_renaming else "gives the images other labels than their folders do"
