"""Image files: their size without decoding, and their pixels as a person sees them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mmsp_processors.errors import RowError


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except FileNotFoundError:
        raise RowError(f"the image {path} does not exist") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RowError(f"the image {path} cannot be read: {error}") from None


def probe_image(path: str) -> tuple[int, int]:
    """Height and width once the image is upright."""
    with _opened(path) as image:
        # The base class's method, since PNG's own decodes the picture to look for EXIF behind it.
        on_its_side = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.width, image.height) if on_its_side else (image.height, image.width)


def decode_image(path: str) -> np.ndarray:
    """uint8 [height, width, 3], upright, with transparency laid over white."""
    with _opened(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image.convert("RGB"))
