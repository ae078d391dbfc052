"""A picture as people save it must decode to what a clean PNG of it gives."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, TiffImagePlugin

from leafnet import Preprocessing
from leafnet.data.synthetic import sample_leaves
from leafnet.images import MultiscaleImage, UnreadableImage, load_square

pillow_heif.register_heif_opener()  # To write HEIF files.
LEAF = sample_leaves(1)[0].crop((20, 0, 200, 224))


def saved(image, format="PNG", **options):
    contents = io.BytesIO()
    image.save(contents, format, **options)
    return contents.getvalue()


def gap(contents, clean=LEAF, framing="pad"):
    return np.abs(load_square(contents, 96, framing).astype(int) - load_square(saved(clean), 96, framing)).mean()


@pytest.mark.parametrize("format", ["JPEG", "TIFF", "WEBP", "BMP", "HEIF", "AVIF"])
def test_formats_whatever_the_extension(format, tmp_path):
    (tmp_path / "leaf.PNG").write_bytes(saved(LEAF, format, **{} if format == "TIFF" else {"quality": 95}))
    assert gap(tmp_path / "leaf.PNG") < 2


@pytest.mark.parametrize("framing", ["pad", "crop", "stretch"])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation(orientation, format, framing):
    from PIL import ImageOps

    exif = Image.Exif()
    exif[0x0112] = orientation
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(LEAF, exif=exif))))
    assert gap(saved(LEAF, format, exif=exif.tobytes()), upright, framing) < 2.5 < gap(saved(LEAF), upright, framing)


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF")])
def test_colour_modes(mode, format):
    assert gap(saved(LEAF.quantize() if mode == "P" else LEAF.convert(mode), format)) < 2


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_grey_of_8_and_16_bits(format):
    grey = LEAF.convert("L")
    assert gap(saved(grey, format), grey.convert("RGB")) == 0
    assert gap(saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), format), grey) == 0


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize(("format", "dtype"), [("TIFF", "<u2"), ("TIFF", ">u2"), ("TIFF", "i4"), ("PNG", "<u2")])
def test_fewer_bits_stored_in_16_keep_their_brightness(bits, format, dtype):
    grey = LEAF.convert("L")
    samples = np.asarray(grey).astype(int) << (bits - 8)
    assert gap(saved(Image.fromarray(samples.astype(dtype)), format), grey) == 0


def colour_tiff(samples, order, deflate):
    """Pillow cannot write 16-bit colour."""
    strip = samples.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if deflate else strip
    height, width, _ = samples.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 8, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return header + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_colour_of_any_depth_in_a_16_bit_tiff(bits, order, deflate):
    contents = colour_tiff(np.asarray(LEAF).astype(int) << (bits - 8), order, deflate)
    assert gap(contents) == gap(Image.open(io.BytesIO(contents))) == 0


def test_white_is_zero():
    grey = LEAF.convert("L")
    negative = Image.fromarray(65535 - np.asarray(grey).astype(np.uint16) * 257)
    assert gap(saved(negative, "TIFF", tiffinfo={262: 0}), grey) == 0


def test_samples_beyond_16_bits_are_refused():
    with pytest.raises(UnreadableImage, match="no fixed white level"):
        gap(saved(Image.new("I", (9, 9), 1 << 20), "TIFF"))


def tiff_of(*pages):
    contents = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(contents) as writer:
        for image, is_preview in pages:
            image.save(writer, "TIFF", tiffinfo={254: int(is_preview)})
            writer.newFrame()
    return contents.getvalue()


def test_a_tiff_may_hold_previews_but_only_one_page():
    small, other = LEAF.reduce(4), LEAF.rotate(180)
    assert gap(tiff_of((LEAF, False), (small, True))) == 0
    with pytest.raises(UnreadableImage, match="raw file"):
        gap(tiff_of((small, True), (LEAF, False)))
    with pytest.raises(UnreadableImage, match="2 pages; save each"):
        gap(two := tiff_of((LEAF, False), (other, False)))
    chosen = Image.open(io.BytesIO(two))
    chosen.seek(1)
    assert gap(chosen, other) == 0


def test_a_heic_is_not_read_from_its_thumbnail():
    assert gap(saved(LEAF, "HEIF", thumbnails=[128]), Image.open(io.BytesIO(saved(LEAF, "HEIF")))) == 0


@pytest.mark.parametrize("framing", ["pad", "crop", "stretch"])
def test_a_jpeg_is_the_same_by_path_and_as_a_pil_image(framing):
    exif = Image.Exif()
    exif[0x0112] = 6
    LEAF.save("leaf.jpg", exif=exif)
    expected = load_square("leaf.jpg", 32, framing)
    with Image.open("leaf.jpg") as image:
        assert np.array_equal(load_square(image, 32, framing), expected)
        assert np.asarray(image).shape == (224, 180, 3)
        assert np.array_equal(load_square(image, 32, framing), expected)
        image.paste("black", (0, 0, *image.size))
        assert load_square(image, 32, framing).max() == 0


def test_transparency_lies_on_white():
    pixels = np.array(LEAF.convert("RGBA"))
    pixels[:50] = 0
    white = np.array(LEAF)
    white[:50] = 255
    assert gap(saved(Image.fromarray(pixels)), Image.fromarray(white)) == 0
    assert load_square(saved(Image.new("P", (9, 9), 0), transparency=0), 16, "pad").min() == 255


def test_an_embedded_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same colours, stored with red and green exchanged, under a profile that says so.
    exchanged = profile.replace(b"rXYZ", b"temp").replace(b"gXYZ", b"rXYZ").replace(b"temp", b"gXYZ")
    stored = Image.fromarray(np.asarray(LEAF)[..., [1, 0, 2]])
    assert gap(saved(stored, icc_profile=exchanged)) < 1 < gap(saved(stored))


def test_a_1200_dpi_a4_scan_is_read_without_a_warning(recwarn):
    scan = Image.new("L", (9921, 14031), 200)
    assert load_square(saved(scan, "JPEG"), 32, "pad")[16, 16].tolist() == [200] * 3
    assert not recwarn


@pytest.mark.parametrize("side", [16_000, 60_000])
def test_a_larger_image_is_refused_from_its_header(side):
    small = saved(LEAF)
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    with pytest.raises(UnreadableImage, match="250 megapixels"):
        load_square(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:], 32, "pad")


@pytest.mark.parametrize(
    "source", [b"", b"words", saved(LEAF, "JPEG")[:2000], saved(LEAF)[:2000], "none.png", np.zeros((9, 9))]
)
def test_what_is_not_a_whole_image_is_refused(source):
    with pytest.raises(UnreadableImage):
        load_square(source, 32, "pad")


def test_the_resize_scales_with_the_crop():
    assert [Preprocessing(size, crop_share=0.875).stored_size for size in (448, 224, 112)] == [512, 256, 128]
    assert Preprocessing(112, crop_share=0.875).load(LEAF).shape == (112, 112, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF"])
def test_a_pictures_regions_are_upright_at_any_scale(kind, orientation):
    y, x = np.indices((203, 301))
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.dstack([x * 0.8, y, x * 0 + 90]).astype(np.uint8)).save("ramp", kind, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open("ramp")))
    picture = MultiscaleImage("ramp", least_side=30)
    assert picture.size == upright.shape[1::-1]
    for scale in (0.12, 0.3, 1):
        pixels, (left, top, right, bottom) = picture.region(scale, (40.5, 60, 150, 171))
        assert left <= 40.5 and top <= 60 and right >= 150 and bottom >= 171
        assert scale <= pixels.shape[1] / (right - left) <= min(1, 2 * scale)
        expected = upright[top:bottom, left:right].mean(axis=(0, 1))
        assert pixels.mean(axis=(0, 1)) == pytest.approx(expected, abs=3)
    assert np.array_equal(picture.pixels(2, (-9, -9, 999, 999)), upright)


@pytest.mark.parametrize(
    ("dpi", "make", "exposed", "expected"),
    [
        (300, None, False, 300 / 2.54),
        (100, "CanoScan", False, 100 / 2.54),
        (72, None, False, None),
        (144, None, False, None),
        (300, "KONICA MINOLTA", False, 300 / 2.54),
        (600, "RICOH", False, 600 / 2.54),
        (240, None, False, None),
        (350, None, False, None),
        (314, None, False, None),
        (300, "NIKON", True, None),
        (300, None, True, None),
    ],
)
def test_only_a_scanners_resolution_is_a_scale(dpi, make, exposed, expected):
    exif = Image.Exif()
    if make:
        exif[0x010F] = make
    if exposed:
        exif.get_ifd(0x8769)[0x829A] = 0.01
    Image.new("RGB", (20, 20)).save("a.jpg", dpi=(dpi, dpi), exif=exif)
    assert MultiscaleImage("a.jpg", 20).px_per_cm == expected


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize(
    ("dpi", "orientation", "expected"),
    [((300, 150), 1, (300 / 2.54, 2)), ((300, 150), 6, (150 / 2.54, 0.5)), ((300, 72), 1, (None, 1))],
)
def test_pixels_that_are_not_square_have_an_aspect_in_the_upright_picture(suffix, dpi, orientation, expected):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (40, 20)).save(f"a.{suffix}", dpi=dpi, exif=exif)
    picture = MultiscaleImage(f"a.{suffix}", 20)
    assert (picture.px_per_cm, picture.pixel_aspect) == expected
    assert picture.size == ((40, 20) if orientation == 1 else (20, 40))


def test_both_resolutions_are_read_from_a_jpeg_that_has_them_only_in_exif():
    exif = Image.Exif()
    exif.update({0x011A: 300, 0x011B: 150, 0x0128: 2})
    Image.new("RGB", (40, 20)).save("a.jpg", exif=exif)
    picture = MultiscaleImage("a.jpg", 20)
    assert (picture.px_per_cm, picture.pixel_aspect) == (300 / 2.54, 2)
