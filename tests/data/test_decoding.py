"""Pixels of every depth and format are read right, or refused with the cause."""

import re
import struct
from io import BytesIO

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

import lowland
from lowland.data.decoding import decode, open_image
from lowland.utils.messages import InputError
from tests.helpers import table_of, tiny
from tests.inputs import wide_profile

GRAY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = np.stack([GRAY, 255 - GRAY, GRAY // 2], axis=2)
DEEP = GRAY.astype(np.uint16) * 257


def with_palette(pixels):
    image = Image.fromarray(np.arange(pixels[..., 0].size, dtype=np.uint8).reshape(pixels.shape[:2]))
    image.putpalette(pixels.tobytes())
    return image


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("a.bmp", Image.fromarray(RGB), {}, RGB),
        ("a.webp", Image.fromarray(RGB), {"lossless": True}, RGB),
        ("gray.png", Image.fromarray(GRAY), {}, GRAY),
        ("palette.png", with_palette(RGB), {}, RGB),
        ("opaque.png", Image.fromarray(RGB).convert("RGBA"), {}, RGB),
        ("clear.png", Image.fromarray(np.dstack([RGB, 0 * GRAY])), {}, 255 + 0 * RGB),
        ("cmyk.tiff", Image.fromarray(RGB).convert("CMYK"), {}, RGB),
        ("deep.png", Image.fromarray(GRAY.astype(np.uint16) * 257), {}, GRAY),
        ("deep.tiff", Image.fromarray((GRAY.astype(np.uint16) * 257).astype(">u2")), {}, GRAY),
        ("sideways.png", Image.fromarray(np.rot90(RGB)), turned(6), RGB),
        ("sideways.tiff", Image.fromarray(np.rot90(RGB)), turned(6), RGB),
        ("sideways.jpg", Image.fromarray(np.rot90(GRAY, -1)), turned(8) | {"quality": 100}, GRAY),
        ("sideways-deep.tiff", Image.fromarray(np.rot90(DEEP).copy()), turned(6), GRAY),
        ("sideways-deep.png", Image.fromarray(np.rot90(DEEP).copy()), turned(6), GRAY),
        ("negative.tiff", Image.fromarray(65535 - DEEP), {"tiffinfo": {262: 0}}, GRAY),
        ("deep.pgm", Image.fromarray(DEEP), {}, GRAY),
        ("half-clear.png", Image.fromarray(np.dstack([0 * RGB, 0 * GRAY + 51])), {}, 204 + 0 * RGB),
        ("infrared.tiff", Image.fromarray(np.dstack([RGB, GRAY + 5])), {}, RGB),
        ("soft-ink.png", Image.fromarray(np.dstack([0 * RGB, GRAY + 5])), {}, np.dstack([250 - GRAY] * 3)),
        ("a.jp2", Image.fromarray(RGB), {}, RGB),
        ("a.tga", Image.fromarray(RGB), {}, RGB),
        ("a.avif", Image.fromarray(GRAY).convert("RGB"), {"quality": 100}, np.dstack([GRAY] * 3)),
        ("a.heic", Image.fromarray(GRAY).convert("RGB"), {"quality": -1}, np.dstack([GRAY] * 3)),
        ("cmyk.jpg", Image.fromarray(RGB).convert("CMYK"), {"quality": 100}, RGB),
    ],
)
def test_every_kind_of_file_gives_the_pixels_that_a_viewer_shows(name, image, options, expected, tmp_path):
    image.save(tmp_path / name, **options)
    found = np.asarray(open_image(tmp_path / name, None), int)
    np.testing.assert_allclose(found, expected, atol=4 if name.endswith(("jpg", "avif", "heic")) else 0)


def write_tiff(path, values, bits, **tags):
    """Uncompressed, with no padding between the values."""
    pixels = np.packbits(np.unpackbits(values.astype(">u2").reshape(-1, 1).view("u1"), axis=1)[:, -bits:]).tobytes()
    height, width, bands = np.atleast_3d(values).shape
    entries = {256: width, 257: height, 258: bits, 259: 1, 262: 1, 273: 8, 277: bands, 278: height, 279: len(pixels)}
    entries |= {int(tag[1:]): value for tag, value in tags.items()}
    listed = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in sorted(entries.items()))
    start = struct.pack("<2sHI", b"II", 42, 8 + len(pixels))
    path.write_bytes(start + pixels + struct.pack("<H", len(entries)) + listed + bytes(4))
    return path


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_tiff_that_states_its_bits_needs_no_setting(bits, tmp_path):
    shades = np.arange(256).reshape(16, 16)
    path = write_tiff(tmp_path / "a.tif", np.round(shades / 255 * (2**bits - 1)), bits)
    assert np.array_equal(open_image(path, None), shades)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_deep_color_keeps_its_low_bits_and_its_transparency(suffix, tmp_path):
    cv2.imwrite(path := tmp_path / f"a.{suffix}", RGB[..., ::-1].astype(np.uint16) * 4)
    assert np.array_equal(open_image(path, (0, 1020)), RGB)
    cv2.imwrite(path, np.dstack([RGB[..., ::-1], 255 * (GRAY > 100)]).astype(np.uint16) * 257)
    assert np.array_equal(open_image(path, None), np.where(GRAY[..., None] > 100, RGB, 255))


@pytest.mark.parametrize(
    ("kind", "black", "step"), [("int8", -128, 1), ("int16", -1024, 8), ("int32", 0, 4000), ("float32", -1, 0.01)]
)
def test_signed_wide_and_float_pixels_need_a_range(kind, black, step, tmp_path):
    values = (black + step * GRAY.astype(float)).astype(kind)
    cv2.imwrite(path := tmp_path / "a.tif", values)
    for given in (path, values, *[Image.fromarray(values)] * kind.endswith("32")):
        with pytest.raises(InputError, match=f"{kind}.*data.pixel_range"):
            open_image(given, None)
        assert np.array_equal(open_image(given, (black, black + 255 * step)), GRAY)


def test_bands_that_are_no_picture_are_refused(tmp_path):
    with pytest.raises(InputError, match="6 bands"):
        open_image(write_tiff(tmp_path / "a.tif", np.ones((4, 4, 6)), 8), None)
    with pytest.raises(InputError, match="one after the other"):
        open_image(write_tiff(tmp_path / "a.tif", np.ones((4, 4, 3)), 16, t262=2, t284=2), None)


def two_classes(root, save):
    for number in range(12):
        (folder := root / ("dim", "lit")[number % 2]).mkdir(parents=True, exist_ok=True)
        save(np.random.default_rng(number).integers(0, 100, (8, 8)) + 150 * (number % 2), folder / str(number))
    return root


@pytest.mark.parametrize("bands", [1, 3])
def test_twelve_bits_in_sixteen_are_refused_until_named_and_then_are_the_same_run_as_bytes(
    bands, refusal, cli, tmp_path
):
    def saver(kind, factor):
        return lambda values, path: cv2.imwrite(f"{path}.png", (np.dstack([values] * bands) * factor).astype(kind))

    deep, plain = (
        two_classes(tmp_path / "deep", saver("uint16", 16)),
        two_classes(tmp_path / "plain", saver("uint8", 1)),
    )
    keys = tiny("ssl", "erm", "data.labels=null", "model.name=cnn-2")
    cv2.imwrite(hot := deep / "lit/hot.png", np.full((8, 8), 65535, "uint16"))
    assert "nearly black" in refusal("train", *keys, f"data.source={deep}")
    hot.unlink()
    assert "data.pixel_range=[0,4095]" in refusal("train", *keys, f"data.source={deep}")
    ours = lowland.load(
        lowland.train(*keys, f"data.source={deep}", "data.pixel_range=[0,4080]", out=tmp_path / "a").path
    )
    theirs = lowland.load(lowland.train(*keys, f"data.source={plain}", out=tmp_path / "b").path)
    assert ours.predict(deep / "lit/1.png") == theirs.predict(plain / "lit/1.png")
    assert "nearly black" in cli("predict", tmp_path / "b", deep, code=2).err


@pytest.mark.parametrize(
    ("suffix", "words"),
    [("tif", "several pages"), ("gif", "several pages"), ("deep.tif", "several pages"), ("png", "fourth band")],
)
def test_what_is_left_out_of_a_file_is_said(suffix, words, capsys, tmp_path):
    def save(values, path):
        values = values.astype("uint16") * 257 if "deep" in suffix else values.astype("uint8")
        image = Image.fromarray(np.dstack([values] * 4) if suffix == "png" else values)
        image.save(f"{path}.{suffix}", save_all=True, append_images=[Image.fromarray(values // 2)] * (suffix != "png"))

    table_of(two_classes(tmp_path, save))
    assert re.search(f"{words}.*12 images", capsys.readouterr().err)


def test_a_model_takes_bytes_as_it_takes_files(tmp_path):
    source = two_classes(tmp_path / "data", lambda values, path: cv2.imwrite(f"{path}.png", values.astype("uint8")))
    model = lowland.load(
        lowland.train(
            *tiny("ssl", "erm", "model.name=cnn-2", "data.labels=null", f"data.source={source}"), out=tmp_path / "run"
        ).path
    )
    paths = sorted(source.rglob("*.png"))
    batch = torch.stack([torch.from_numpy(cv2.imread(path)).permute(2, 0, 1) for path in paths])
    assert model.predict(batch) == model.predict(paths) == model.predict((batch / 255).double())
    assert model.predict(batch[0]) == model.predict(batch[0] / 255) == model.predict(paths[0])
    with pytest.raises(InputError, match="from 0 to 1"):
        model.predict(batch.float())


@pytest.mark.parametrize(
    ("low", "span", "pixel_range"), [(29_500, 100, None), (60_000, 2000, None), (9000, 9000, [0, 4095])]
)
def test_pixels_that_would_be_all_one_shade_are_refused_with_the_range_that_keeps_them(
    low, span, pixel_range, tmp_path
):
    two_classes(tmp_path, lambda values, path: cv2.imwrite(f"{path}.tif", (low + values / 255 * span).astype("uint16")))
    with pytest.raises(InputError, match="all one shade") as refusal:
        table_of(tmp_path, pixel_range=pixel_range)
    advised = [float(each) for each in re.search(r"pixel_range=\[(\d+),(\d+)\]", str(refusal.value)).groups()]
    assert np.ptp(table_of(tmp_path, pixel_range=advised).thumbnails) > 128


@pytest.mark.parametrize(("form", "mode"), [("JPEG", "RGB"), ("PNG", "RGBA"), ("WEBP", "RGB"), ("TIFF", "RGB")])
def test_a_color_profile_is_applied_and_a_broken_one_ignored(form, mode):
    ripe, srgb = Image.new(mode, (8, 8), (205, 45, 55)), ImageCms.createProfile("sRGB")
    dull = ImageCms.profileToProfile(ripe, srgb, BytesIO(wide_profile()))
    for profile, expected in ((wide_profile(), ripe), (b"broken", dull)):
        dull.save(file := BytesIO(), form, icc_profile=profile)
        np.testing.assert_allclose(
            decode(file.getvalue(), None).getpixel((0, 0)), expected.getpixel((0, 0))[:3], atol=8
        )
    assert dull.getpixel((0, 0))[0] < 190


def test_a_phones_largest_photo_is_read_at_a_quarter_of_its_sides():
    Image.new("L", (16320, 12240), 99).save(file := BytesIO(), "JPEG")
    limit = Image.MAX_IMAGE_PIXELS
    image = decode(file.getvalue(), None)
    assert (image.size, image.getpixel((0, 0)), Image.MAX_IMAGE_PIXELS) == ((4080, 3060), 99, limit)
