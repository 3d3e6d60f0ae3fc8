"""Image decoding and encoding, through Pillow."""

from __future__ import annotations

import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from dtmrecon.core.arrays import Colors
from dtmrecon.core.errors import InputError
from dtmrecon.io.files import PathLike, add_path_to_errors, translate_parser_errors

if TYPE_CHECKING:
    from PIL.Image import Image

# Above the resolution of cameras, and below Pillow's decompression bomb warning.
MAX_PIXEL_COUNT = 80_000_000


def read_image(path: PathLike) -> Image:
    """Read an image as 8-bit RGB, or RGBA if it has transparency, in its EXIF orientation."""
    from PIL import ImageOps

    with (
        add_path_to_errors(path),
        Path(path).open("rb") as file,
        translate_parser_errors("image"),
    ):
        return _convert_to_8_bit(ImageOps.exif_transpose(_open_image(file)))


def decode_image(data: bytes) -> Colors | None:
    """Decode a PNG or JPEG to shape (height, width, 3). Return None if it is invalid or too big."""
    try:
        with translate_parser_errors("image"), warnings.catch_warnings(action="ignore"):
            image = _convert_to_8_bit(_open_image(io.BytesIO(data), ["PNG", "JPEG"]))
            return np.asarray(image)[..., :3]
    except InputError:
        return None


def encode_png(pixels: Colors) -> bytes:
    """Encode uint8 pixels of shape (height, width, 3) as a PNG file."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def save_image(image: Image, file: BinaryIO, format_name: str) -> None:
    """Encode `image` to `file` in the Pillow format `format_name`."""
    image.save(file, format_name, compress_level=3)


def _open_image(file: BinaryIO, formats: list[str] | None = None) -> Image:
    from PIL import Image

    image = Image.open(file, formats=formats)
    if image.width * image.height > MAX_PIXEL_COUNT:
        raise InputError(f"the image has over {MAX_PIXEL_COUNT:,} pixels; scale it down")
    return image


def _convert_to_8_bit(image: Image) -> Image:
    from PIL import Image

    if image.mode.startswith("I;16"):  # `convert` would clip 16-bit values instead of scaling them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA" if image.has_transparency_data else "RGB")
