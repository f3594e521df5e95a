"""`predict --heatmaps`: a picture for each image, of where the evidence for its label lies."""

import os
from pathlib import Path

from lowland.commands.inference.classifier import Classifier
from lowland.data.decoding import open_image
from lowland.utils.files import replacing
from lowland.utils.messages import InputError

HEATMAP_SIDE = 448


class Painter:
    """Writes heat maps into a new folder, in which they lie as the images do in theirs."""

    def __init__(self, model: Classifier, root: Path, paths: list[str]) -> None:
        if root.exists() and (root.is_file() or any(root.iterdir())):
            raise InputError(f"{root} exists already. Name a new folder in --heatmaps.")
        self.model, self.root = model, root
        self.source = os.path.commonpath([Path(path).parent.resolve() for path in paths])

    def draw(self, path: str, label: int) -> None:
        from lowland.models.heatmaps import heatmap  # timm and matplotlib take seconds to import

        picture = heatmap(self.model.backbone, open_image(path, self.model.pixel_range), label, HEATMAP_SIDE)
        folder = self.root / Path(path).parent.resolve().relative_to(self.source)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"{Path(path).name}.jpg") as file:
            picture.save(file, "JPEG", quality=90)
