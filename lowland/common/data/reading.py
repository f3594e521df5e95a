"""Finds the reader for a location that a recipe names."""

from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from lowland.common.data.settings import ON_THE_HUB, DataSettings, is_path
from lowland.common.data.sources import manifest
from lowland.common.data.sources.base import Source
from lowland.common.data.sources.digits import BUILT_IN
from lowland.common.data.sources.folders import from_folders
from lowland.common.data.sources.python import from_python
from lowland.common.data.sources.torchvision_files import from_torchvision
from lowland.common.utils.errors import InputError, suggest
from lowland.common.utils.passed import PYTHON, passed


def read_source(location: str, data: DataSettings, labeled: bool = True) -> Source:
    if location in BUILT_IN:
        return BUILT_IN[location]()
    if location.startswith(PYTHON):
        return {"train": from_python(passed(location), data.columns, data.group)}
    if not is_path(location):
        from lowland.common.data.sources.huggingface import from_id  # `datasets` takes seconds to import

        source = from_id(ON_THE_HUB.get(location) or location.removeprefix("hf:"), data.columns, data.group)
        return {
            split: replace(source_split, gray=location == "fashion-mnist") for split, source_split in source.items()
        }

    path = Path(location)
    if path.is_file():
        if path.suffix.lower() not in manifest.SUFFIXES:
            raise InputError(f"{path} is no manifest ({', '.join(manifest.SUFFIXES)}). Name one, or a folder.")
        return manifest.from_manifest(path, data.columns, data.group)
    if not path.is_dir():
        siblings = [
            other.name for other in path.parent.glob("*") if other.is_dir() or other.suffix in manifest.SUFFIXES
        ]
        known = [*BUILT_IN, *ON_THE_HUB]
        raise InputError(
            f"There is no folder or file {path}. Give a folder, a manifest, hf:OWNER/NAME, or a known name. "
            f"{suggest(path.name, get_close_matches(path.name, siblings) or known)}"
        )
    if found := from_torchvision(path):
        return found
    if any(path.glob("*.parquet")) or any(path.glob("*/*.parquet")):
        from lowland.common.data.sources.huggingface import from_parquet

        return from_parquet(path, data.columns, data.group)
    return from_folders(path, data.layout or data.usual_layout, certain=data.layout is not None, labeled=labeled)
