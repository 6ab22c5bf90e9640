"""An image file as a viewer shows it: upright, in sRGB, and on white where it is transparent."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from pelton_tokenizer.media.limits import MAX_PIXELS, MAX_SIDE
from pelton_tokenizer.media.processor import Size

# Pillow reads dozens more, one of them by running another program.
FORMATS = ("JPEG", "PNG", "WebP", "GIF", "BMP", "TIFF", "AVIF")
_OTHER_KINDS = {
    "a HEIC photo": rb"....ftyp(hei|hev|mif1|msf1)",
    "audio": rb"ID3|OggS|fLaC|RIFF....WAVE|\xff[\xf1-\xfb]|....ftypM4A",
    "a video": rb"....ftyp(?!avi)|\x1aE\xdf\xa3|RIFF....AVI",
    "a PDF": rb"%PDF",
    "an SVG drawing": rb".{0,512}<svg",
    "a web page": rb"(?i)\s*<(!doctype )?html",
    "empty": rb"\Z",
}
# By EXIF orientation. From 5 on, the sides change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MAX_SCANNED_PIXELS = 50 * MAX_PIXELS  # each scan of a progressive JPEG passes over all of it
_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
# Pillow keeps so many freed blocks, of up to 16 MiB. Fresh ones would add half to a JPEG's time.
Image.core.set_blocks_max(4)  # type: ignore[attr-defined]
warnings.filterwarnings("ignore", module="PIL")  # they are about callers' files


class BadImage(Exception):
    """The message reads on from the image's name."""


def measure(file: bytes) -> Size:
    """The size that `decode` gives, from the header alone."""
    with _opened(file) as image:
        width, height = image.size
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise _too_large(f"{width} x {height} pixels")
        scans = file.count(b"\xff\xda") if image.info.get("progressive") else 1
        if scans * width * height > _MAX_SCANNED_PIXELS:
            raise BadImage(f"is a progressive JPEG of {scans} scans, too many for its size")
        return (height, width) if _orientation(image) >= 5 else (width, height)


def decode(file: bytes) -> Image.Image:
    """In RGB. Of an animation or of several pages, the first."""
    with _opened(file) as stored:
        turn = _TURNS.get(_orientation(stored))
        stored.load()
        image = _in_8_bits(stored)
        alpha = None
        if image.has_transparency_data:
            alpha = (image if image.mode == "RGBA" else image.convert("RGBA")).getchannel("A")
        image = _in_srgb(image, stored.info.get("icc_profile"))
        if alpha is not None and alpha.getextrema() != (255, 255):
            image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
        return image if turn is None else image.transpose(turn)


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    """The format is told by the bytes, whatever media type came with them."""
    try:
        yield Image.open(io.BytesIO(file), formats=FORMATS)
    except (BadImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(f"more than {2 * MAX_PIXELS} pixels") from None
    except UnidentifiedImageError:
        kinds = (kind for kind, start in _OTHER_KINDS.items() if re.match(start, file, re.DOTALL))
        kind = next(kinds, "damaged, or in another format")
        raise BadImage(f"is {kind}, which is not supported: send {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders share no error class
        raise BadImage(f"is damaged: {error}") from None


def _too_large(size: str) -> BadImage:
    return BadImage(f"has {size}, but the limit is {MAX_PIXELS}, and {MAX_SIDE} on a side")


def _orientation(image: Image.Image) -> int:
    if image.format != "TIFF":  # which Pillow turns by itself
        with suppress(Exception):  # viewers ignore EXIF that they cannot read
            # PNG's own method would decode the pixels, to look behind them. Browsers don't.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            if orientation in _TURNS:
                return int(orientation)
    return 1


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper greys, not scale them."""
    if image.mode == "F":
        return image.point(lambda value: value * 255).convert("L")
    if image.mode.startswith("I"):
        grey = image.convert("I").point(lambda value: value / 256).convert("L")
        grey.info.pop("transparency", None)
        return grey
    return image


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Phones and Macs save in Display P3, and printers in CMYK."""
    colours = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    if image.mode != colours:
        image = image.convert(colours)
    if profile:
        with suppress(OSError, TypeError, ImageCms.PyCMSError):  # viewers ignore a bad profile too
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in (source.profile.profile_description or ""):
                return ImageCms.buildTransform(source, _SRGB, colours, "RGB").apply(image)
    return image if colours == "RGB" else image.convert("RGB")
