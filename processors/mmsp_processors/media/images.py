"""Reads the size of an image file, and decodes it as an image viewer would show it."""

import io
import math
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageOps
from PIL.AvifImagePlugin import AvifImageFile
from PIL.PngImagePlugin import PngImageFile
from pillow_heif import register_heif_opener

from mmsp_processors.errors import RowError
from mmsp_processors.media.colours import BT709, over_white, to_standard_colours
from mmsp_processors.notes import Note

MAX_PIXELS = 210_000_000  # Phone cameras reach 200 million pixels, which Pillow's own limit refuses.
_DECODED_PIXELS = 300_000_000  # A store that an earlier version built may name such pictures.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or _DECODED_PIXELS, _DECODED_PIXELS // 2)
_STRIP_PIXELS = 2**22  # Colours are converted this many at a time, since each conversion makes a copy.
_WHOLE_PIXELS = 2**26  # A larger picture is averaged down as it is read.
_REDUCING_GAP = 3  # Averaging stops at this multiple of the final size, so that it does not show in the result.
_HEADER_BYTES = 4096  # An AVIF file states its colours within these.
_SRGB_TOLERANCE = 2  # The many profiles of sRGB differ by up to this many levels.
_SIDEWAYS = (5, 6, 7, 8)  # These EXIF orientations swap a picture's height and width.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
register_heif_opener()
# EPS is left out, since Pillow would hand it to Ghostscript as a program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM", "PSD", "ICO", "TGA")


@contextmanager
def open_image(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=FORMATS) as image:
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
    # This is the base class's method, since PNG's own decodes the picture to look for EXIF behind it.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def probe_image(path: str) -> tuple[int, int]:
    """Returns the height and the width that the image has once it is upright."""
    with open_image(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if _orientation(image) in _SIDEWAYS:
            return image.width, image.height
        return image.height, image.width


def image_notes(path: str) -> tuple[Note, ...]:
    """Notes a 16-bit grey image that is nearly black. No other kind of image is decoded for this.

    It is not brightened, since its values may be measurements.
    """
    with open_image(path) as image:
        if image.mode.startswith("I;16") and 4 * _brightest(image) < (_white_level(image) or 0):
            advice = "It uses under a quarter of its range, as a 12-bit scan does. Save it with 8 bits."
            return (Note("{} is nearly black, as in a viewer", "a 16-bit image", advice),)
    return ()


def decode_image(path: str, size: Sequence[int] | None = None) -> np.ndarray:
    """Returns uint8 sRGB [height, width, 3] of the first frame, upright, with transparency laid over white.

    Given the `size` that it will be scaled to, a huge picture comes out smaller than it is.
    """
    with open_image(path) as image:
        factor = 1
        if size and image.width * image.height > _WHOLE_PIXELS:
            factor = _prepare_reduction(image, size)
        picture = render_image(image, factor)
        image.close()
        return np.array(picture)


def _prepare_reduction(image: Image.Image, size: Sequence[int]) -> int:
    """Lets the decoder shrink the image towards the (height, width) in `size`. Returns the factor that is left."""
    height, width = size
    if _orientation(image) in _SIDEWAYS:
        height, width = width, height
    least_height = _REDUCING_GAP * height
    least_width = _REDUCING_GAP * width
    image.draft(None, (least_width, least_height))  # JPEG can be decoded at a fraction of its size.
    return max(1, min(image.width // least_width, image.height // least_height))


def render_image(image: Image.Image, factor: int = 1) -> Image.Image:
    """Returns the open file's current frame as an upright sRGB picture, with each side divided by `factor`."""
    orientation = _orientation(image)
    _scale_transparent_colour(image)
    image.load()
    picture = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    white = _white_level(image)
    is_negative = _is_negative(image)
    profile = image.info.get("icc_profile")
    transfer, primaries = (BT709, BT709) if profile else _coded_colours(image)
    for top, strip in _strips(image, factor):
        if white:
            strip = _eight_bit_grey(strip, white, is_negative)
        colours = to_standard_colours(_srgb(strip, profile), transfer, primaries)
        if strip.has_transparency_data:
            colours = over_white(colours, strip.convert("RGBA").getchannel("A"))
        picture.paste(colours.reduce(factor), (0, top // factor))
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _scale_transparent_colour(image: Image.Image) -> None:
    """Scales a PNG's transparent colour to 8 bits. Pillow does that only to its pixels, as it loads them."""
    if not isinstance(image, PngImageFile) or not image.tile or image.tell() or "transparency" not in image.info:
        return
    stored_mode = image.tile[0].args
    colour = image.info["transparency"]
    if stored_mode == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in colour)
    elif stored_mode in ("L;2", "L;4"):
        brightest = 3 if stored_mode == "L;2" else 15
        image.info["transparency"] = colour * 255 // brightest


def _coded_colours(image: Image.Image) -> tuple[int, int]:
    """Returns the transfer function and the primaries that HEIC and AVIF state by number, as a video does."""
    if stated := image.info.get("nclx_profile"):
        return stated["transfer_characteristics"], stated["color_primaries"]
    if isinstance(image, AvifImageFile):  # Pillow does not report them.
        with open(image.filename, "rb") as file:
            _, _, box = file.read(_HEADER_BYTES).partition(b"colrnclx")
        if len(box) >= 4:
            primaries, transfer = struct.unpack_from(">2H", box)
            return transfer, primaries
    return BT709, BT709


def _strips(image: Image.Image, multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    """Yields each horizontal strip with its first row. The height of all but the last is a multiple of `multiple`."""
    rows = max(1, _STRIP_PIXELS // (image.width * multiple)) * multiple
    if rows >= image.height:
        yield 0, image
        return
    for top in range(0, image.height, rows):
        bottom = min(top + rows, image.height)
        yield top, image.crop((0, top, image.width, bottom))


def _greys(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, dtype=np.float32))


def _brightest(image: Image.Image) -> float:
    return max(_greys(strip).max() for _, strip in _strips(image))


def _white_level(image: Image.Image) -> float | None:
    """Returns the value of white in a 16- or 32-bit grey image. Pillow would clip at 255, and turn a scan white."""
    if not image.mode.startswith(("I", "F")):
        return None
    if image.mode.startswith("I;16"):
        tags = getattr(image, "tag_v2", {})  # A TIFF may say that it holds fewer bits.
        bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        stated_white = tags.get(ExifTags.Base.MaxSampleValue, (0,))[0]
        return stated_white or 2**bits - 1
    brightest = _brightest(image)
    return next((level for level in (1, 255, 65535) if brightest <= level), brightest)


def _is_negative(image: Image.Image) -> bool:
    """Whether a TIFF stores white as 0. Pillow inverts such a picture only if it has 8 bits or fewer."""
    return getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0


def _eight_bit_grey(image: Image.Image, white: float, is_negative: bool) -> Image.Image:
    greys = _greys(image)
    result = Image.fromarray((greys.clip(0, white) * (255 / white)).round().astype(np.uint8))
    if is_negative:
        result = ImageOps.invert(result)
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(greys != image.info["transparency"]))
    return result


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Returns the picture's colours as RGB, without its transparency."""
    mode = {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode == "P" and image.has_transparency_data:
        image = image.convert("RGBA")  # Pillow warns if a palette's alpha is dropped in one step.
    if profile and (transform := _transform(profile, mode)):
        return transform.apply(image.convert(mode))
    return image.convert("RGB")


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the conversion from the profile to sRGB, or None if the picture's plain values are the ones to show."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Decoding threads share the transform, so it must not remember its last pixel.
        flags = ImageCms.Flags.NOCACHE
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (ImageCms.PyCMSError, OSError):
        return None  # Viewers also show the plain values when the profile is broken.
    # A profile's name does not tell, since "linear sRGB" is not sRGB.
    colours = np.array(list(product((0, 64, 128, 255), repeat=3)), np.uint8)
    sample = Image.fromarray(colours[None]).convert(mode)
    change = ImageChops.difference(transform.apply(sample), sample.convert("RGB"))
    return transform if np.asarray(change).max() > _SRGB_TOLERANCE else None
