"""Folders of image files, whose names are the classes, the domains and the splits, unless a table there disagrees."""

import os
import re
import tarfile
import zipfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from lowland.data.decoding import image_suffixes
from lowland.data.images import Files
from lowland.data.sources.base import Categories, Source, SourceSplit
from lowland.data.sources.columns import ReaderOptions
from lowland.data.sources.listing import NO_IMAGE, Account, leave_out_masks, listing, walk
from lowland.data.sources.manifest import from_manifest
from lowland.data.sources.marks import names_its_kind, origins_in_folders
from lowland.data.sources.names import IMAGE_FOLDERS, LABEL_FILES, PLAIN_SPLITS, split_named, tidy
from lowland.data.sources.sheets import SUFFIXES
from lowland.data.table import OTHER
from lowland.utils.messages import InputError, note, quietly, some

Layout = Literal["class", "domain/class"]
ARCHIVES = re.compile(r".*\.(zip|tar|tgz|tar\.\w+|7z|rar|tfrecords?(-\d+-of-\d+)?|rec|arrow|mds|beton|h5|hdf5|l?mdb)")
MAYBE_NO_IMAGES = (".h5", ".hdf5", ".mdb", ".arrow")  # as often a model or a database
UNREAD_TABLES = (".xls", ".ods", ".numbers", ".csv.gz", ".tsv.gz", ".json.gz", ".jsonl.gz")
MOST_TABLES, BYTES_TO_SEARCH = 100, 2**20


class Folder(NamedTuple):
    place: tuple[str, ...]
    """The levels above it that say something."""
    path: Path
    files: list[str]


class FolderReader(NamedTuple):
    layout: Layout
    certain: bool
    """Whether the user named the layout."""
    trusts_folders: bool
    """Whether the folders count, whatever a table among them says."""
    reading: ReaderOptions

    def read(self, root: Path) -> Source:
        leave_out_masks(root, self.reading.account)
        require_unpacked(root, self.reading.account)
        source = self._read_splits(root)
        if self.reading.labeled and self.reading.account.strict and not self.trusts_folders:
            otherwise = "move the table away" if self.certain else f"set data.layout={self.layout}"
            require_agreeing_tables(root, source, self.reading, otherwise)
        return source

    def _read_splits(self, root: Path) -> Source:
        if not (splits := self._splits_in(root)):
            return self._read_split(root, "train")
        source: Source = {}
        for name, split in splits.items():
            reader = self._replace(reading=replace(self.reading, labeled=self.reading.labeled and split != "unlabeled"))
            found = reader._read_split(root / name, split)
            if len(found) > 1 and (split != "train" or (found.keys() - {"train"}) & set(splits.values())):
                raise InputError(f"{root / name} is a split, and has splits of its own. Name one of the two levels.")
            source |= found if len(found) > 1 else dict(zip([split], found.values(), strict=False))
        return source

    def _splits_in(self, root: Path) -> dict[str, str]:
        subfolders, _ = listing(root, self.reading.account)
        splits = {name: split for name in subfolders if (split := split_named(name))}
        train = next((name for name, split in splits.items() if split == "train"), None)
        if not train:  # a class may well be named `dev`
            splits = {name: split for name, split in splits.items() if name.lower() in PLAIN_SPLITS}
        others = [name for name in subfolders if splits and name not in splits and self._images_below(root / name)]
        # Beside boat, bus and car, `train` is a class, and then it holds images of its own.
        is_a_class = train and others and len(splits) == 1 and next(walk(root / train, self.reading.account))[1]
        has_no_label = others and set(splits.values()) == {"unlabeled"}  # a folder like a class's
        if not splits or is_a_class or has_no_label or (self.certain and (others or not train)):
            return {}
        if others or not train or len(set(splits.values())) < len(splits):
            raise InputError(
                f"It is unclear what the folders in {root} are: {some(subfolders, 8)}. Splits must be train and at "
                "most one each of val, test and unlabeled, so move the others away or name the training folder itself. "
                f"If none of them is a split, set data.layout={self.layout}."
            )
        return splits

    def _images_below(self, folder: Path) -> bool:
        return any(files for _, files in walk(folder, self.reading.account))

    def _read_split(self, root: Path, split: str) -> Source:
        reading = self.reading
        folders = [Folder(path.relative_to(root).parts, path, files) for path, files in walk(root, reading.account)]
        if not any(folder.files for folder in folders):
            raise InputError(f"There are no images in {root}. Check the path.")
        folders = _without_idle_levels(folders, root)
        flat = not any(folder.place for folder in folders if folder.files)
        if reading.labeled and flat and (described := self._described(root)):
            return described
        if reading.labeled and flat and split != "train":
            note(f"Leaving out {root}, whose images have no labels. To train on them, name it in data.unlabeled.")
            return {}
        by_split = _by_inner_split(folders, self.layout.count("/") + 1, root) or {split: folders}
        return {name: self._source_split(root, members) for name, members in by_split.items()}

    def _described(self, root: Path) -> Source:
        """Reads the one table of labels beside images that lie in no class folders."""
        tables = [root / name for name in listing(root, self.reading.account)[1] if name.lower().endswith(SUFFIXES)]
        if len(tables := [path for path in tables if LABEL_FILES.search(path.stem.lower())]) != 1:
            return {}
        source = from_manifest(tables[0], self.reading)
        if not any(each.labels.used() for each in source.values()):
            return {}
        self.reading.account.tables.add(tables[0])
        return source

    def _source_split(self, root: Path, folders: list[Folder]) -> SourceSplit:
        places = [folder.place for folder in folders for _ in folder.files]
        paths = [f"{folder.path}{os.sep}{name}" for folder in folders for name in folder.files]
        layout, depth, images = self.layout, self.layout.count("/") + 1, Files(paths, self.reading.pixel_range)
        domains = Categories.named([place[0] if place else "" for place in places]) if depth == 2 else None
        if not self.reading.labeled or self._is_heap(root, places, depth):
            return SourceSplit(images, Categories.unknown(len(paths)), domains)
        below = [place[depth] if place[depth:] else "" for place in places]
        has_origins = self.reading.group == "auto" and origins_in_folders(below)
        groups = {"subfolder": Categories.named(below)} if has_origins else {}

        loose = [path for path, place in zip(paths, places, strict=True) if len(place) < depth]
        if loose and not self.reading.classes:
            other_fix = (
                "If there are no domains, set data.layout=class."
                if domains
                else "If a table has their labels, name that. If none has a label, list the classes in data.classes. "
                "Others go in data.unlabeled, or to `lowland predict`."
            )
            raise InputError(f"Labeled images belong in {root}/{layout.upper()}/, unlike {some(loose, 2)}. {other_fix}")
        if not self.certain and any(below) and not (groups and names_its_kind(below)):
            self._doubt_subfolders(root, [each for each in folders if each.files], depth)
        classes = [folder.place[-1] for folder in folders if len(folder.place) == depth]
        labels = Categories.named([place[depth - 1] if place[depth - 1 :] else "" for place in places], classes)
        return SourceSplit(images, labels, domains, groups=groups)

    def _is_heap(self, root: Path, places: list[tuple[str, ...]], depth: int) -> bool:
        """Whether the user has named the classes, and no folder has the name of one."""
        folders = Categories.named([place[depth - 1] for place in places if place[depth - 1 :]]).names
        if not self.reading.classes or set(map(tidy, folders)) & set(map(tidy, [*self.reading.classes, OTHER])):
            return False
        if folders:
            note(f"No folder in {root}, such as '{folders[0]}', is named as a class is. So its images have no labels.")
        return True

    def _doubt_subfolders(self, root: Path, folders: list[Folder], depth: int) -> None:
        deep = [each for each in folders if each.place[depth:]]
        if len(deep) == len(folders):
            raise InputError(
                f"Every image in {root} is deeper than {self.layout}/image, as those in {deep[0].path} are, so the "
                "classes are unclear. Name the right folder, or set data.layout=class or data.layout=domain/class."
            )
        places = {each.place for each in folders}
        if repeated := next((each for each in deep if each.place[1:] in places), None):
            self.reading.account.doubt(
                f"{root / repeated.place[0]} has the same folders again as {root}, and may be a copy. Remove one of "
                "the two, or name the inner one."
            )
        self.reading.account.doubt(
            f"{deep[0].path} lies within the class '{deep[0].place[depth - 1]}'. If its images are of that class, set "
            f"data.layout={self.layout}. If not, move it away."
        )


def _without_idle_levels(folders: list[Folder], root: Path) -> list[Folder]:
    """Drops a level that all images lie below, such as `images`, or the second `train` that unzipping makes."""
    places = [folder.place for folder in folders if folder.files]
    for level in reversed(range(min(map(len, places)))):
        names = {place[level] for place in places}
        if len(names) == 1 and tidy(name := names.pop()) in (*IMAGE_FOLDERS, tidy(root.name)):
            kept = (each for each in folders if each.place[level : level + 1] in ((), (name,)))
            folders = [each._replace(place=each.place[:level] + each.place[level + 1 :]) for each in kept]
    return folders


def _by_inner_split(folders: list[Folder], depth: int, root: Path) -> dict[str, list[Folder]]:
    """Sorts the folders by a level of splits, as in DOMAIN/train/CLASS or CLASS/train, if there is one."""
    for level in range(1, depth + 1):
        names = {each.place[level] for each in folders if each.files and each.place[level:]}
        splits = {name: split_named(name) for name in sorted(names)}
        if "train" not in splits.values() or len(set(splits.values()) - {None}) < 2:
            continue
        if not all(splits.values()) or any(each.files and not each.place[level:] for each in folders):
            raise InputError(
                f"The folders in {root} have splits such as train and test beside other things: {some(splits, 8)}. "
                "Move the others away, or list the images in a manifest."
            )
        by_split = defaultdict(list)
        for each in folders:
            if each.place[level:] and (split := splits.get(each.place[level])):
                by_split[split].append(each._replace(place=each.place[:level] + each.place[level + 1 :]))
        return by_split
    return {}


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


def require_agreeing_tables(root: Path, source: Source, reading: ReaderOptions, otherwise: str) -> None:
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
        if conflict := _conflict_with_folders(path, listed, reading):
            reading.account.doubt(
                f"{path} {conflict}. To go by that table, set data.source={path}. To go by the folders, {otherwise}."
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


def _conflict_with_folders(table: Path, listed: dict[str, tuple[str, str]], reading: ReaderOptions) -> str | None:
    """Says what a table knows of the `listed` images, each with its split and label, that the folders do not."""
    says_split = next(filter(None, map(split_named, re.split(r"[\W_]+", table.stem))), None)
    try:
        with quietly():
            source = from_manifest(table, replace(reading, account=Account(strict=False)))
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
