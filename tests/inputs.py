"""Writes the images, manifests and pretrained models that the tests read."""

import csv
import json
import re
import struct

import numpy as np
from PIL import Image, ImageCms
from safetensors.torch import save_file

from lowland.data.sources.digits import BUILT_IN
from lowland.utils.randomness import seeded

COLORS = {"red": (200, 40, 40), "green": (40, 200, 40), "tan": (190, 170, 110), "other": (30, 30, 220)}


def write_images(root, folders, count=6, seed=0, size=12):
    """Noise images whose color depends on their folder's name, so that there is something to learn."""
    random = np.random.default_rng(seed)
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        color = np.random.default_rng(list((root / folder).name.encode())).integers(0, 200, 3)
        for index in range(count):
            pixels = color + random.integers(0, 56, (size, size, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / folder / f"{index:03}.png")
    return root


def write_backbone(folder, architecture="test_vit", **model_args):
    """A small model in timm's format, with a normalization of its own. It stands in for a pretrained one."""
    import timm

    model_args = model_args or {"img_size": 16, "patch_size": 4, "depth": 2}
    with seeded(0):
        model = timm.create_model(architecture, **model_args)
    model.pretrained_cfg |= {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    timm.models.save_for_hf(model, folder, model_args=model_args, safe_serialization=True)
    return f"model.name=local-dir:{folder}"


def write_clip(folder, **vision):
    """A small vision-language model in open_clip's format, with random weights."""
    import open_clip

    config = {
        "embed_dim": 12,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 16, "patch_size": 4, "layers": 2, "width": 32, "head_width": 8} | vision,
        "text_cfg": {"context_length": 16, "width": 8, "heads": 2, "layers": 1},
    }
    folder.mkdir(exist_ok=True)
    preprocessing = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing}))
    with seeded(0):
        save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    return f"model.name=open-clip:local-dir:{folder}"


def write_siglip(folder):
    """A small model of SigLIP's design in open_clip's format, with random weights and a tokenizer of a few words."""
    import open_clip
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = ["<unk>", "<eos>", "<pad>", "a", "the", "big", "red", "fox", "sea", "lion", "yak"]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    vision = {"image_size": 160, "timm_model_name": "test_vit3", "timm_pool": "map", "timm_proj": "none"}
    text = {"context_length": 8, "vocab_size": len(words), "width": 8, "heads": 2, "layers": 1, "pool_type": "last"}
    text |= {"no_causal_mask": True, "hf_tokenizer_name": "some/siglip", "tokenizer_kwargs": {"clean": "canonicalize"}}
    config = {"embed_dim": 96, "vision_cfg": vision, "text_cfg": text}
    preprocessing = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    stored = {"model_cfg": config | {"custom_text": True}, "preprocess_cfg": preprocessing}
    (folder / "open_clip_config.json").write_text(json.dumps(stored))
    with seeded(0):
        save_file(open_clip.CustomTextCLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    return f"model.name=open-clip:local-dir:{folder}"


def write_mnist(root, count=3):
    """Some of the built-in digits, in MNIST's folders."""
    digits = BUILT_IN["digits"]()["train"].images
    for row in range(10 * count):
        save(digits.open(row), root / ("test" if row < 10 else "train") / str(row % 10) / f"{row}.png")
    return root


def write_manifest(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_files(page, folder):
    """The code that a page says to put in a file."""
    for name, code in re.findall(r"In `(\w+\.py)`[^`]*```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        (folder / name).write_text(code, "utf-8")


def domain_folders(domains=("art", "photo", "sketch"), classes=("cat", "dog")):
    return [f"{domain}/{name}" for domain in domains for name in classes]


def scene(seed, size=64):
    """A smooth picture in color. No two seeds give ones that look alike."""
    patches = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(patches).resize((size, size), Image.Resampling.BICUBIC)


def wide_profile():
    """sRGB's color profile, with the primaries of ProPhoto RGB."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in {b"rXYZ": (0.7977, 0.288, 0), b"gXYZ": (0.1352, 0.7119, 0), b"bXYZ": (0.0313, 0, 0.8249)}.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile)


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def paint(root, kinds, count, seed, light=0, flat=False):
    """No two of the images look alike, and their color tells their class."""
    for place, kind in enumerate(kind for kind in kinds for _ in range(count)):
        pixels = 0.25 * (np.float32(scene(1000 * seed + place, 24)) - 128) + COLORS[kind] + light
        name = f"{kind}-{seed}-{place}.png"
        save(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), root / name if flat else root / kind / name)
    return root
