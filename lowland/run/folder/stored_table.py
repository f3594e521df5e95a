"""A run's table of images as a parquet file, with a row for each image."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lowland.data.images import THUMBNAIL, UNKNOWN, Files, Rows
from lowland.data.sources.base import Categories
from lowland.data.split import Split
from lowland.data.table import SPLITS, ImageTable
from lowland.run.folder import migrate
from lowland.utils.files import replacing
from lowland.utils.messages import InputError

ROLES = {"pool": "unlabeled", "labeled": "labeled", "val": "val", "test": "test", "oracle": "oracle"}
"""By each field of a split, its name in the files. An image that is in several has the last as its role."""
ABOUT = ("name", "classes", "domain_names", "group_names", "channels", "pixel_range", "is_benchmark", "suggested")


def write_table(path: Path, table: ImageTable, split: Split) -> None:
    def named(indices: Rows, names: list[str]) -> pa.Array:
        return pa.array([text or None for text in Categories(indices, names).texts()], pa.string())

    rows, roles = range(len(table.hashes)), np.full(len(table.hashes), UNKNOWN)
    for number, field in enumerate(ROLES):
        roles[getattr(split, field)] = number
    columns = {
        "path": pa.array([os.fsencode(table.images.name(row)) for row in rows], pa.binary()),  # it need not be UTF-8
        "hash": table.hashes,
        "likeness": table.likeness,
        "label": named(table.labels, table.classes),
        "domain": named(table.domains, table.domain_names),
        "group": named(table.groups, table.group_names),
        "marks": pa.array(table.marks, pa.list_(pa.string())),
        "origin": table.origins,
        "seen": np.isin(rows, table.seen),
        "at_random": np.isin(rows, table.at_random),
        "split": named(table.splits, list(SPLITS)),
        "role": named(roles, list(ROLES.values())),
        "fault": pa.array([table.faults.get(row) for row in rows], pa.string()),
    }
    if table.taught is not None:
        columns["taught"] = pa.FixedSizeListArray.from_arrays(table.taught.ravel(), len(table.classes))
    about = json.dumps(migrate.stamped({key: getattr(table, key) for key in ABOUT}))
    content = pa.BufferOutputStream()
    pq.write_table(
        pa.table(columns, metadata={"lowland": about}), content, compression="zstd", write_page_checksum=True
    )
    with replacing(path) as file:
        file.write(content.getvalue())


def read_stored_table(path: Path) -> ImageTable:
    """Reads the table. It names its images, and `find_images` makes sure of them.

    Its thumbnails are blank, since a run stores none. `thumbnails_of` gets them from the images.
    """
    try:
        stored = pq.ParquetFile(pa.BufferReader(path.read_bytes()), page_checksum_verification=True).read()
        about = migrate.unstamped(json.loads(stored.schema.metadata[b"lowland"]), path)
        taught = None
        if "taught" in stored.column_names:
            taught = stored["taught"].combine_chunks().flatten().to_numpy().reshape(stored.num_rows, -1)
            stored = stored.drop_columns("taught")
        columns = stored.to_pydict()

        def numbered(column: str, names: list[str]) -> Rows:
            numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)} | {None: UNKNOWN}
            return np.array([numbers[name] for name in columns[column]], np.int64)

        return ImageTable(
            images=Files([os.fsdecode(each) for each in columns["path"]], about["pixel_range"]),
            hashes=np.array(columns["hash"], np.int64),
            likeness=np.array(columns["likeness"], np.int64),
            splits=numbered("split", list(SPLITS)),
            labels=numbered("label", about["classes"]),
            domains=numbered("domain", about["domain_names"]),
            groups=numbered("group", about["group_names"]),
            marks=list(map(tuple, columns["marks"])),
            origins=np.array(columns["origin"], np.int64),
            thumbnails=np.broadcast_to(np.uint8(0), (stored.num_rows, THUMBNAIL, THUMBNAIL)),
            seen=np.flatnonzero(columns["seen"]),
            at_random=np.flatnonzero(columns["at_random"]),
            taught=taught,
            faults={row: fault for row, fault in enumerate(columns["fault"]) if fault},
            **about,
        )
    except (pa.ArrowException, OSError, KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is damaged. Restore it from a copy or, if the run's data is unchanged, delete it."
        ) from error
