"""Reads the size of an image file, and decodes it as an image viewer would show it."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps
from pillow_heif import register_heif_opener

from mmsp_processors.errors import RowError
from mmsp_processors.notes import Note

MAX_PIXELS = 210_000_000  # Phone cameras reach 200 million pixels, which Pillow's own limit refuses.
_DECODED_PIXELS = 300_000_000  # A store that an earlier version built may name such pictures.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or _DECODED_PIXELS, _DECODED_PIXELS // 2)
_STRIP_PIXELS = 2**22  # Colours are converted this many at a time, since each conversion makes a copy.
_WHOLE_PIXELS = 2**26  # A larger picture is averaged down as it is read.
_REDUCING_GAP = 3  # Averaging stops at this multiple of the final size, so that it does not show in the result.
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
        raise RowError(f"the image {path} has more than {MAX_PIXELS:,} pixels; scale it down") from None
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
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return (image.width, image.height) if _orientation(image) in (5, 6, 7, 8) else (image.height, image.width)


def image_notes(path: str) -> tuple[Note, ...]:
    """Only a 16-bit grey image is decoded for this. It is not brightened, since its values may be measurements."""
    with _opened(path) as image:
        if image.mode.startswith("I;16") and 4 * _brightest(image) < (_white_level(image) or 0):
            advice = "It uses under a quarter of its range, as a 12-bit scan does. Save it with 8 bits."
            return (Note("{} is nearly black, as in a viewer", "a 16-bit image", advice),)
    return ()


def decode_image(path: str, size: Sequence[int] | None = None) -> np.ndarray:
    """uint8 sRGB [height, width, 3] of the first frame, upright, with transparency laid over white.

    Given the `size` that it will be scaled to, a huge picture comes out smaller than it is.
    """
    with _opened(path) as image:
        orientation, factor = _orientation(image), 1
        if size and image.width * image.height > _WHOLE_PIXELS:
            least = [_REDUCING_GAP * side for side in (size if orientation in (5, 6, 7, 8) else size[::-1])]
            image.draft(None, (least[0], least[1]))  # JPEG can be decoded at a fraction of its size.
            factor = max(1, min(image.width // least[0], image.height // least[1]))
        image.load()
        page = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
        white = _white_level(image)
        for top, strip in _strips(image, factor):
            page.paste(_as_seen(strip, white, image.info.get("icc_profile")).reduce(factor), (0, top // factor))
        image.close()
        page.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(page, in_place=True)
        return np.array(page)


def _strips(image: Image.Image, multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    rows = max(1, _STRIP_PIXELS // (image.width * multiple)) * multiple
    for top in range(0, image.height, rows):
        yield top, image if rows >= image.height else image.crop((0, top, image.width, min(top + rows, image.height)))


def _greys(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, dtype=np.float32))


def _brightest(image: Image.Image) -> float:
    return max(_greys(strip).max() for _, strip in _strips(image))


def _white_level(image: Image.Image) -> float | None:
    """The value of white in a 16- or 32-bit grey image. Pillow clips these at 255, which turns a scan white."""
    if not image.mode.startswith(("I", "F")):
        return None
    if image.mode.startswith("I;16"):
        tags = getattr(image, "tag_v2", {})  # A TIFF may say that it holds fewer bits.
        bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        return tags.get(ExifTags.Base.MaxSampleValue, (0,))[0] or 2**bits - 1
    brightest = _brightest(image)
    return next((level for level in (1, 255, 65535) if brightest <= level), brightest)


def _as_seen(image: Image.Image, white: float | None, profile: bytes | None) -> Image.Image:
    if white:
        image = Image.fromarray((_greys(image).clip(0) * (255 / white)).round().astype(np.uint8))
    if not image.has_transparency_data:
        return _srgb(image, profile)
    image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(_srgb(image.convert("RGB"), profile), mask=image.getchannel("A"))
    return page


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and image.mode in ("RGB", "CMYK", "P"):
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                image = image.convert("RGB") if image.mode == "P" else image
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
        except (ImageCms.PyCMSError, OSError):
            pass  # Viewers also show the plain values when the profile is broken.
    return image.convert("RGB")
