"""Image files: their size without decoding, and their pixels as a person sees them."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps
from pillow_heif import register_heif_opener

from mmsp_processors.errors import RowError

MAX_PIXELS = 300_000_000  # Phones take 200 million, which Pillow's own limit refuses.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or MAX_PIXELS, MAX_PIXELS // 2)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
register_heif_opener()
# Not EPS, which Pillow would hand to Ghostscript as a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM", "PSD", "ICO", "TGA")


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except FileNotFoundError:
        raise RowError(f"the image {path} does not exist") from None
    except Image.DecompressionBombError:
        raise RowError(f"the image {path} has more than {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise RowError(f"the image {path} cannot be read: {error}") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    # The base class's method, since PNG's own decodes the picture to look for EXIF behind it.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def probe_image(path: str) -> tuple[int, int]:
    """Height and width once the image is upright."""
    with _opened(path) as image:
        return (image.width, image.height) if _orientation(image) in (5, 6, 7, 8) else (image.height, image.width)


def decode_image(path: str) -> np.ndarray:
    """uint8 sRGB [height, width, 3] of the first frame, upright, with transparency laid over white."""
    with _opened(path) as opened:
        image = _eight_bits(ImageOps.exif_transpose(opened) if _orientation(opened) != 1 else opened)
        if not image.has_transparency_data:
            return np.array(_srgb(image, opened.info.get("icc_profile")))
        image = image.convert("RGBA")
        page = Image.new("RGB", image.size, "white")
        page.paste(_srgb(image.convert("RGB"), opened.info.get("icc_profile")), mask=image.getchannel("A"))
        return np.array(page)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys, which turns a 16-bit scan white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    top = (
        65535
        if image.mode.startswith("I;16")
        else next((top for top in (1, 255, 65535) if values.max() <= top), values.max())
    )
    return Image.fromarray((values.clip(0) * (255 / top)).round().astype(np.uint8))


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and image.mode in ("RGB", "CMYK", "P"):
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                image = image.convert("RGB") if image.mode == "P" else image
                image = (
                    ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
                )
        except (ImageCms.PyCMSError, OSError):
            pass  # Viewers also show the plain values when the profile is broken.
    return image.convert("RGB")
