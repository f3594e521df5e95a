"""From an image file, as people keep them, to upright 8-bit pixels."""

import warnings
from collections.abc import Sequence
from functools import cache, lru_cache
from io import BytesIO
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import NamedTuple, TypeAlias

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, TiffImagePlugin
from PIL.ExifTags import Base as Tag
from torch import Tensor

from lowland.utils.files import LFS_POINTER
from lowland.utils.messages import InputError

pillow_heif.register_heif_opener()

MAX_PIXELS = 175_000_000
MAX_JPEG_PIXELS = 260_000_000  # a JPEG of more than MAX_PIXELS is decoded at a quarter of its sides
TOO_LARGE = f"over the limit of {MAX_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} for a JPEG"
_LIMIT_LOCK = Lock()
USUAL_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
DECODING = 2  # raise it whenever an image would decode to other pixels, so that the store forgets the old ones
# Pillow knows these, but has no decoder for them, or would run another program.
UNDECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
ICONS = {".ico", ".icns", ".cur"}
WHITE = 65535
# What decoding notes in an image's `info`:
DEPTH = "had over 8 bits"
FOURTH_BAND = "had a fourth band"
PAGES = "had several pages"

PixelRange: TypeAlias = Sequence[float] | None
"""The values of black and white in images of over 8 bits. None is what each file says."""
FEWEST_SHADES = 16


class Depth(NamedTuple):
    """The values in an image of over 8 bits, less a few hot and dead pixels."""

    darkest: float
    brightest: float
    black: float
    white: float
    guessed: bool
    """Whether black and white are only taken to be those of 16 bits."""

    @property
    def is_dark(self) -> bool:
        return self.guessed and 0 < self.brightest <= WHITE // 4

    @property
    def is_flat(self) -> bool:
        """Whether it varies, but over a few shades at most once it is scaled. A user's own range must leave two."""
        low, high = np.interp([self.darkest, self.brightest], [self.black, self.white], [0, 255])
        return bool(self.darkest < self.brightest and high - low < (FEWEST_SHADES if self.guessed else 2))


@cache
def image_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(dict.fromkeys(name for name in (*USUAL_FORMATS, *Image.ID) if name in Image.OPEN.keys() - UNDECODED))


@cache
def image_suffixes() -> set[str]:
    known = (*image_formats(), "MPO")
    return {suffix for suffix, name in Image.registered_extensions().items() if name in known} - ICONS


def decode(content: bytes, pixel_range: PixelRange, at_least: int | None = None, in_srgb: bool = True) -> Image.Image:
    """Decodes a file. Given `at_least`, a JPEG may come out smaller, down to that side, which is faster."""
    if content[:4] in TiffImagePlugin.PREFIXES and (deep := _deep_tiff(content, pixel_range)):
        return deep
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = _opened(content)
        if image.width * image.height > MAX_PIXELS:
            if image.format not in ("JPEG", "MPO") or image.width * image.height > MAX_JPEG_PIXELS:
                raise ValueError(TOO_LARGE)
            at_least = at_least or min(image.size) // 4
        # A phone's JPEG is an MPO, whose further frames are previews.
        pages = image.format != "MPO" and getattr(image, "is_animated", False)
        if image.format == "PNG" and content[24] == 16 and not image.mode.startswith("I"):
            image = _noted(from_deep(_all_bits(content), pixel_range), "exif", image.getexif().tobytes())
        elif at_least:
            image.draft(None, (at_least, at_least))
        return _noted(plain(image, pixel_range, in_srgb), PAGES, pages)


def _opened(content: bytes) -> Image.Image:
    try:
        return Image.open(BytesIO(content), formats=image_formats())
    except Image.UnidentifiedImageError:
        if content.startswith(LFS_POINTER):
            raise ValueError("a Git LFS pointer, which `git lfs pull` replaces with the image") from None
        raise ValueError("not an image in a format that can be read") from None
    except Image.DecompressionBombError:
        if content.startswith(b"\xff\xd8"):
            return _large_jpeg(content)
        raise ValueError(TOO_LARGE) from None


def _large_jpeg(content: bytes) -> Image.Image:
    """Reads the header of a JPEG that is over Pillow's own limit, as a phone's largest photos are."""
    with _LIMIT_LOCK:  # the limit belongs to the whole program, so it is put back
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(BytesIO(content), formats=["JPEG"])
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def may_be_deep(content: bytes) -> bool:
    """Whether a file of a usual format may have over 8 bits: a TIFF, a PPM, or a PNG that says so."""
    is_deep_png = content.startswith(b"\x89PNG") and content[24:25] == bytes([16])
    return is_deep_png or content[:4] in TiffImagePlugin.PREFIXES or content.startswith(b"P")


def plain(image: Image.Image, pixel_range: PixelRange, in_srgb: bool = True) -> Image.Image:
    """Returns the image as a viewer shows it: upright, in 8-bit gray or sRGB, and on white where it is transparent."""
    holds_16_bits = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
    is_tiff, image = image.format == "TIFF", ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip them, not scale them
        return from_deep(np.asarray(image, np.uint16 if holds_16_bits and image.mode != "F" else None), pixel_range)
    if in_srgb and (profile := image.info.get("icc_profile")):
        image = _in_srgb(image.convert("RGBA") if image.mode == "P" else image, profile)
    if image.mode == "RGBA" and _is_a_band(np.asarray(image.getchannel("A"))):
        image = _noted(image.convert("RGB") if is_tiff else image, FOURTH_BAND, True)
    if image.has_transparency_data:
        flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        flat.info = {key: image.info[key] for key in (DEPTH, FOURTH_BAND) if key in image.info}
        image = flat
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    if not (transform := _to_srgb(profile, image.mode)):
        return image
    converted = transform.apply(image)
    converted.info = {key: value for key, value in image.info.items() if key != "icc_profile"}
    return converted


@lru_cache
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns None where the profile is sRGB's, or is broken. A viewer ignores it then too."""
    try:
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        wanted = "RGB" if mode in ("L", "CMYK") else mode
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, wanted, flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    colors = Image.frombytes(mode, (64, 64), np.random.default_rng(0).bytes(4 * 64 * 64))
    change = np.asarray(transform.apply(colors), int) - np.asarray(colors.convert(wanted))
    return transform if np.abs(change).max() > 2 else None


def from_deep(values: np.ndarray, pixel_range: PixelRange, bits: int = 16) -> Image.Image:
    """[H, W] or [H, W, C] values, of which only unsigned ones of up to 16 `bits` say what white is."""
    unsigned = values.dtype.kind == "u" and values.itemsize == 2
    colors = values[..., :3] if values.ndim == 3 else values
    if not (unsigned or pixel_range):
        raise ValueError(
            f"its pixels are {values.dtype.name}, from {np.nanmin(colors):g} to {np.nanmax(colors):g}, so black and "
            "white are not defined: give them as data.pixel_range=[BLACK,WHITE]"
        )
    black, white = pixel_range or (0, 2**bits - 1)
    shades = np.interp(np.nan_to_num(colors, nan=-np.inf), (black, white), (0, 255))
    if unsigned and values.shape[2:] == (4,):
        shades = np.dstack([shades, values[..., 3] * (255 / (2**bits - 1))])
    image = Image.fromarray(shades.round().astype(np.uint8))
    darkest, brightest = np.quantile(np.nan_to_num(colors), [0.001, 0.999], method="nearest").tolist()
    image.info[DEPTH] = Depth(darkest, brightest, black, white, guessed=not pixel_range and bits == 16)
    return image


def open_image(
    image: bytes | str | PathLike[str] | Image.Image | np.ndarray | Tensor, pixel_range: PixelRange
) -> Image.Image:
    if isinstance(image, Tensor):
        if image.ndim not in (2, 3) or (image.ndim == 3 and len(image) not in (1, 3, 4)):
            raise InputError(f"An image tensor is [C, H, W] with 1 or 3 channels, not {list(image.shape)}.")
        if image.is_floating_point():
            if not (image.min() >= 0 and image.max() <= 1):
                raise InputError("An image tensor holds bytes, or floats from 0 to 1. Drop Normalize: Lowland does it.")
            image = (255 * image).round().byte()
        image = (image.permute(1, 2, 0) if image.ndim == 3 else image).cpu().numpy()
    if isinstance(image, np.ndarray):
        if image.dtype not in (np.uint8, np.uint16) and not pixel_range:
            raise InputError(f"An image array must hold bytes (uint8), not {image.dtype}, or set data.pixel_range.")
        if image.ndim < 2 or image.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
            raise InputError(f"An image array is [H, W] or [H, W, C], not {list(image.shape)}.")
        values = image[..., 0] if image.shape[2:] == (1,) else image
        image = Image.fromarray(values) if values.dtype == np.uint8 else from_deep(values, pixel_range)
    if not isinstance(image, Image.Image | str | PathLike | bytes):
        raise InputError(f"An image is a path, a PIL image, an array or a tensor, not a {type(image).__name__}.")
    try:
        if isinstance(image, Image.Image):
            return plain(image, pixel_range)
        return decode(image if isinstance(image, bytes) else Path(image).read_bytes(), pixel_range)
    except Exception as error:  # a decoder may raise anything at a damaged file
        name = "an image" if isinstance(image, Image.Image | bytes) else Path(image)
        raise InputError(f"Cannot read {name} ({fault_of(error)}).") from error


def require_contrast(depths: list[Depth], what: str) -> None:
    """Refuses deep images of which many would lose their contrast, as a camera's 12 bits in 16-bit files do."""
    lost = [each for each in depths if each.is_dark or each.is_flat]
    varied, flat = sum(each.darkest < each.brightest for each in depths), sum(each.is_flat for each in depths)
    if not lost or (len(lost) < 0.9 * varied and flat < 0.25 * varied):
        return
    darkest, brightest = min(each.darkest for each in lost), max(each.brightest for each in lost)
    if lost[0].is_dark and darkest < brightest / 2:
        bits = max(8, int(brightest).bit_length() + int(brightest).bit_length() % 2)
        raise InputError(
            f"The 16-bit pixels of {what} go no higher than {brightest:,.0f}, and would be nearly black. Train with "
            f"data.pixel_range=[0,{2**bits - 1}] if they hold {bits} bits, or [0,{WHITE}] if they are so dark."
        )
    raise InputError(
        f"The pixels of {what} lie from {darkest:g} to {brightest:g}, and would be all one shade on a scale from "
        f"{lost[0].black:g} to {lost[0].white:g}. Train with data.pixel_range=[{darkest:g},{brightest:g}], or the like."
    )


def fault_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _deep_tiff(content: bytes, pixel_range: PixelRange) -> Image.Image | None:
    """Decodes a TIFF of over 8 bits, and no other. Pillow drops the low bits of color, and opens no 10 or 14."""
    file = BytesIO(content)
    tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(16 if content[2] == 43 else 8))
    file.seek(tags.next)
    tags.load(file)
    bits, bands = max(tags.get(Tag.BitsPerSample, (1,))), tags.get(Tag.SamplesPerPixel, 1)
    is_cmyk, is_signed = tags.get(Tag.PhotometricInterpretation) == 5, 2 in tags.get(Tag.SampleFormat, ())
    if bands > 4 + is_cmyk or (bits > 8 and (bands == 2 or is_cmyk)):
        raise ValueError(f"it has {bands} bands of {bits} bits: save the gray or color ones alone")
    if bits <= 8 and not is_signed:
        return None
    if bands > 1 and tags.get(Tag.PlanarConfiguration) == 2:
        raise ValueError(f"its {bits}-bit bands are stored one after the other: save them interleaved by pixel")
    if tags[Tag.ImageWidth] * tags[Tag.ImageLength] > MAX_PIXELS:
        raise ValueError(TOO_LARGE)
    values = _all_bits(content)
    image = from_deep(values >> (16 - bits) if 8 < bits < 16 else values, pixel_range, bits)
    image.format = "TIFF"
    image = plain(image, pixel_range)
    white_is_zero = tags.get(Tag.PhotometricInterpretation) == 0
    return _noted(ImageOps.invert(image) if white_is_zero else image, PAGES, bool(tags.next))


def _all_bits(content: bytes) -> np.ndarray:
    import cv2  # few need it

    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    if (values := cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
        raise ValueError("its deep pixels are damaged, or compressed in a way that cannot be read")
    return values if values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]]


def _is_a_band(alpha: np.ndarray) -> bool:
    """Whether it is a band such as infrared. Transparency is even, or all or nothing but for its edges."""
    return bool(alpha.min() < alpha.max() and ((alpha > 0) & (alpha < 255)).mean() > 0.5)


def _noted(image: Image.Image, key: str, value: object) -> Image.Image:
    if value:
        image.info[key] = value
    return image
