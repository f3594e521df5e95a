"""Classifies image files by the ONNX model of the same name that lies beside this script.

It needs `pip install onnxruntime numpy pillow`, and also `pillow-heif` for HEIC photos.
"""

import argparse
import csv
import io
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageOps

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

Image.MAX_IMAGE_PIXELS = 260_000_000
LARGEST_WHOLE = 175_000_000


def as_a_viewer_shows(path: str, pixel_range: list[float]) -> Image.Image:
    """Returns the image upright, in 8-bit sRGB, and on white where it is transparent."""
    image: Image.Image = Image.open(path)
    if image.width * image.height > LARGEST_WHOLE:
        image.draft(None, (min(image.size) // 4,) * 2)
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        return Image.fromarray(np.interp(np.asarray(image), pixel_range, (0, 255)).round().astype(np.uint8))
    if profile := image.info.get("icc_profile"):
        image = image.convert("RGBA") if image.mode == "P" else image
        mode = "RGB" if image.mode in ("L", "CMYK") else image.mode
        with suppress(ImageCms.PyCMSError):  # a viewer ignores a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=mode) or image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def resized(image: Image.Image, wanted: dict[str, Any]) -> Image.Image:
    image, (height, width) = image.convert("RGB" if wanted["color"] == "RGB" else "L"), wanted["size"]
    if wanted["resize"].startswith("squash"):
        return image.resize((width, height), Image.Resampling.BILINEAR)
    if wanted["resize"].startswith("crop"):
        rounded, (w, h) = int if width == height else round, image.size
        whole = max(width, rounded(height * w / h)), max(height, rounded(width * h / w))
        left, top = round((whole[0] - width) / 2), round((whole[1] - height) / 2)
        return image.resize(whole, Image.Resampling.BICUBIC).crop((left, top, left + width, top + height))
    factor = max(image.width / width, image.height / height)
    size = max(1, round(image.width / factor)), max(1, round(image.height / factor))
    padded = Image.new(image.mode, (width, height), tuple(wanted["pad_color"]))
    padded.paste(image.resize(size, Image.Resampling.BICUBIC), ((width - size[0]) // 2, (height - size[1]) // 2))
    return padded


def about(session: onnxruntime.InferenceSession, key: str) -> Any:
    return json.loads(session.get_modelmeta().custom_metadata_map[key])


def classify(session: onnxruntime.InferenceSession, path: str) -> tuple[str, float]:
    """Returns an image's likeliest class, and its probability."""
    wanted = about(session, "preprocessing")
    pixels = np.asarray(resized(as_a_viewer_shows(path, wanted["pixel_range"]), wanted), np.float32) / 255
    logits = session.run(None, {"images": np.atleast_3d(pixels).transpose(2, 0, 1)[None]})[0][0]
    return about(session, "classes")[logits.argmax()], float(1 / np.exp(logits - logits.max()).sum())


def files_in(place: str) -> list[str]:
    if not Path(place).is_dir():
        return [place]
    return [
        str(path) for path in sorted(Path(place).rglob("[!.]*")) if path.suffix.lower() in Image.registered_extensions()
    ]


def main() -> None:
    session = onnxruntime.InferenceSession(Path(__file__).with_suffix(".onnx"))
    thresholds = about(session, "class_thresholds")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="image files, or folders of them")
    parser.add_argument("--accuracy", choices=thresholds, help="give no label where the model is too unsure for this")
    arguments, table = parser.parse_args(), csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["path", "label", "confidence"])
    faults = []
    for path in [file for place in arguments.paths for file in files_in(place)]:
        try:
            label, confidence = classify(session, path)
        except (OSError, Image.DecompressionBombError) as error:
            faults.append(f"Cannot read {path}: {error}\n")
            continue
        if arguments.accuracy and confidence < thresholds[arguments.accuracy].get(label, np.inf):
            label = ""
        # The apostrophe keeps a spreadsheet from running a name as a formula.
        cells = [f"'{text}" if text.startswith(tuple("=+-@")) else text for text in (path, label)]
        table.writerow([*cells, f"{confidence:.6f}"])
    parser.exit(2 if faults else 0, "".join(faults))


if __name__ == "__main__":
    main()
