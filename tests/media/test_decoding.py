"""Pictures as people send them look as they do in a viewer, and other files are named."""

import base64
import random
import struct
import zlib
from urllib.parse import quote_from_bytes

import numpy as np
import pytest
from PIL import Image, ImageCms

from pelton.requests import chat_request
from pelton_tokenizer.media.decoding import BadImage, decode, measure
from pelton_tokenizer.media.limits import MAX_PIXELS
from pelton_tokenizer.media.sources import take_sources
from tests.media.pictures import noise, saved

# Blocks that JPEG keeps, in colours that a palette holds. No turn or flip leaves it the same.
COLOURS = np.array([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[0, 0, 0], [255] * 3, [255, 255, 0]]])
UPRIGHT = COLOURS.astype("u1").repeat(16, 0).repeat(16, 1)
PICTURE = Image.fromarray(UPRIGHT)
GREYS = np.arange(256, dtype="u1").reshape(8, 32)
FAITHFUL = {"quality": 100, "subsampling": "4:4:4"}


def assert_shows(file, expected, tolerance=0):
    image = decode(file)
    assert image.mode == "RGB" and measure(file) == image.size == expected.shape[1::-1]
    assert np.abs(np.asarray(image, int) - expected).max() <= tolerance


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", FAITHFUL),
        ("RGB", "JPEG", FAITHFUL | {"progressive": True}),
        ("RGB", "JPEG", FAITHFUL | {"exif": b"Exif\0\0junk", "icc_profile": b"junk"}),
        ("CMYK", "JPEG", FAITHFUL),
        ("RGB", "MPO", FAITHFUL | {"save_all": True, "append_images": [noise(8, 8)]}),
        ("RGB", "AVIF", FAITHFUL),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGBA", "PNG", {}),
        ("P", "PNG", {}),
        ("P", "GIF", {"save_all": True, "append_images": [noise(48, 32)]}),
        ("RGB", "BMP", {}),
        ("CMYK", "TIFF", {"compression": "tiff_lzw"}),
    ],
)
def test_every_format_and_mode(mode, format, options):
    assert_shows(saved(PICTURE.convert(mode), format, **options), UPRIGHT, 3)


# EXIF says on which sides of the view the stored first row and first column lie.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: UPRIGHT[:, ::-1].swapaxes(0, 1),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: UPRIGHT[::-1].swapaxes(0, 1),
    99: UPRIGHT,
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_turned_photo_stands_upright(format):
    options = {"JPEG": FAITHFUL, "AVIF": FAITHFUL, "WEBP": {"lossless": True}}.get(format, {})
    for orientation, stored in STORED.items():
        if orientation < 9 or format == "JPEG":
            (exif := Image.Exif())[0x0112] = orientation
            assert_shows(saved(Image.fromarray(stored), format, exif=exif, **options), UPRIGHT, 3)


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (GREYS, "PNG"),
        (GREYS.astype("u2") * 257, "PNG"),
        ((GREYS.astype("u2") * 257).astype(">u2"), "TIFF"),
        (GREYS.astype("f4") / 255, "TIFF"),
    ],
)
def test_greys_of_any_depth(values, format):
    assert_shows(saved(Image.fromarray(values), format), GREYS[..., None].repeat(3, 2), 1)


def test_what_is_transparent_shows_white():
    black, alpha = Image.new("L", (32, 8)), Image.fromarray(GREYS)
    for image in (Image.merge("RGBA", [black] * 3 + [alpha]), Image.merge("LA", [black, alpha])):
        assert_shows(saved(image), 255 - GREYS[..., None].repeat(3, 2))
    no_black = np.where(UPRIGHT.any(2, keepdims=True), UPRIGHT, 255)
    palette = PICTURE.convert("P")
    assert_shows(saved(PICTURE, transparency=(0, 0, 0)), no_black)
    for format in ("PNG", "GIF"):
        assert_shows(saved(palette, format, transparency=palette.getpixel((0, 31))), no_black)


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for mode in ("RGB", "RGBA", "P"):
        assert_shows(saved(PICTURE.convert(mode), icc_profile=swapped), UPRIGHT[..., ::-1], 1)
    assert_shows(saved(PICTURE, icc_profile=srgb), UPRIGHT)


def claiming(width, height):
    """A PNG of a few bytes, whose header gives this size."""
    file = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def test_pixels_are_counted_from_the_header():
    assert measure(claiming(16_320, 12_240)) == (16_320, 12_240)  # a phone's 200 megapixels
    for size in ((15_000, 15_000), (60_000, 60_000), (1, 70_000)):
        with pytest.raises(BadImage, match=f"the limit is {MAX_PIXELS}"):
            measure(claiming(*size))


@pytest.mark.parametrize(
    ("file", "named"),
    [
        (b"", "is empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x18ftypisom\0\0\0\0isommp42", "video"),
        (b"RIFF\0\0\0\0WAVEfmt ", "audio"),
        (b"%PDF-1.7", "PDF"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (b"<!DOCTYPE html>", "web page"),
        (saved(PICTURE, "PPM"), "another format"),
    ],
    ids=range(8),
)
def test_other_files_are_refused_by_name(file, named):
    with pytest.raises(BadImage, match=named):
        measure(file)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "AVIF"])
def test_a_damaged_file_is_refused_or_has_the_size_that_was_promised(format):
    file, draw = saved(noise(40, 30), format), random.Random(0)
    with pytest.raises(BadImage, match="damaged"):
        decode(file[: len(file) * 2 // 3])
    for _ in range(60):
        broken = bytearray(file)
        broken[draw.randrange(300)] = draw.randrange(256)
        try:
            size = measure(bytes(broken))
            assert size[0] * size[1] > 1e6 or decode(bytes(broken)).size == size
        except BadImage:
            pass


def test_base64_in_any_spelling():
    file = bytes(range(256)) * 2 + b"\xff\xfe"
    plain = base64.b64encode(file).decode()
    for url in (
        f"data:image/jpeg;base64,{plain}",
        f" DATA:image/png;charset=utf-8;BASE64, {plain}\n",
        f"data:;base64,{plain.rstrip('=')}",
        "data:image/png;base64," + base64.encodebytes(file).decode().replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(file).decode()}",
        f"data:image/png;base64,{quote_from_bytes(plain.encode(), safe='')}",
        f"data:image/png,{quote_from_bytes(file)}",
    ):
        [source] = take_sources(chat_request("hi", {"images": [url]}).chat)
        assert source.content == file
