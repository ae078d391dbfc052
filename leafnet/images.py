"""The one decoder. It serves the cache, training and prediction, and needs no torch."""

import io
import math
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageSequence, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from leafnet.errors import LeafnetError

MAX_PIXELS = 250_000_000
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".gif", ".heic", ".heif", ".avif"}
)
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "HEIF", "AVIF")
THUMBNAIL_SIDE = 64
SENSOR_BITS = (8, 10, 12, 14, 16)
PREVIEW_OR_MASK = 0b101  # Bits of a TIFF page's NewSubfileType.
FILE_POSITION = threading.Lock()  # One PIL image may be given to several decoding threads.
# The EXIF orientations as steps: swap the axes, then mirror the upright picture.
SIDEWAYS, MIRRORED_ACROSS, MIRRORED_DOWN = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)
# What scanners offer, and whole pixels per mm. Screens, cameras and photo editors write 72, 96, 144, 180, 240 or 350.
SCANNER_DPI = {*range(100, 12801, 50), 360, 720, 254, 508, 1016} - {350}
EXPOSURE_TAGS = (ExifTags.Base.ExposureTime, ExifTags.Base.FNumber, ExifTags.Base.FocalLength)
STRIP_PIXELS = 4_000_000

Framing = Literal["stretch", "crop", "pad"]
ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Box = tuple[float, float, float, float]  # Left, top, right, bottom.


class UnreadableImage(LeafnetError):
    """An image could not be decoded. The message is the cause; the caller names the file."""


def load_square(source: ImageSource, side: int, framing: Framing) -> np.ndarray:
    """Decode to upright sRGB on white, `[side, side, 3]` uint8. Raises `UnreadableImage`."""
    with _decoding(source, side, framing) as decoded:
        return _square(decoded.image, side, framing)


def load_with_thumbnail(file: Path, side: int, framing: Framing) -> tuple[np.ndarray, np.ndarray, int]:
    """`load_square`, the whole picture stretched to `[64, 64, 3]` whatever the framing, and its shorter side."""
    with _decoding(file, side, framing) as decoded:
        square, shorter_side = _square(decoded.image, side, framing), min(decoded.size)
        if min(decoded.image.size) >= min(2 * THUMBNAIL_SIDE, shorter_side):
            return square, decoded.thumbnail(), shorter_side
    with _decoding(file, 2 * THUMBNAIL_SIDE, "stretch") as finer:
        return square, finer.thumbnail(), shorter_side


class MultiscaleImage:
    """An image whose parts can be read at any scale, upright, in sRGB and on white. Raises `UnreadableImage`.

    A JPEG is first decoded only as finely as a longer side of `least_side` needs, and again if more is asked for.

    Attributes:
        size: `(width, height)` of the upright picture at full resolution.
        px_per_cm: The resolution across the upright picture that a scanner recorded, or None.
        pixel_aspect: A pixel's height over its width: 2 at 300 dpi across and 150 down. It is 1 without `px_per_cm`.

    >>> MultiscaleImage(Image.new("RGB", (640, 480)), least_side=100).pixels(0.5).shape
    (240, 320, 3)
    """

    def __init__(self, source: ImageSource, least_side: int) -> None:
        self._source = source
        self._decoded: dict[int, Image.Image] = {}  # By how many full pixels each of their pixels spans.
        self._decode(least_side)

    def _decode(self, least_side: int) -> None:
        with _decoding(self._source, least_side, "pad") as decoded:
            image = decoded.image
            self.px_per_cm, self.pixel_aspect = _scanner_scale(image)
            image.load()  # TIFF turns itself upright as it loads, so its size and orientation are read afterwards.
            if 0 in image.size:
                raise UnreadableImage("an image with no pixels")
            self._orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            self._profile = image.info.get("icc_profile")
            width, height = decoded.size if isinstance(image, JpegImageFile) else image.size
            self.size = (height, width) if self._orientation in SIDEWAYS else (width, height)
            # A new dictionary, since another thread may be reading the old one.
            self._decoded = self._decoded | {round(decoded.size[0] / decoded.box[2]): _eight_bit(image)}

    def thumbnail(self) -> np.ndarray:
        """As `load_with_thumbnail` gives it."""
        image = self._decoded[step := max(self._decoded)]
        width, height = self.size[::-1] if self._orientation in SIDEWAYS else self.size
        return _Decoded(image, (0, 0, width / step, height / step), (width, height)).thumbnail()

    def pixels(self, scale: float, box: Box | None = None) -> np.ndarray:
        """`[h, w, 3]` uint8 at `scale` of full resolution or more, up to 1: the whole picture, or `box` of it."""
        return self.region(scale, box)[0]

    def region(self, scale: float, box: Box | None = None) -> tuple[np.ndarray, Box]:
        """`pixels`, and the `(left, top, right, bottom)` that they cover at full resolution: `box`, rounded outward."""
        largest_step = max(1, int(1 / scale + 1e-6))
        if min(self._decoded) > largest_step:
            self._decode(math.ceil(max(self.size) / largest_step))
        step = max((step for step in self._decoded if step <= largest_step), default=min(self._decoded))
        image = self._decoded[step]
        factor = max(1, largest_step // step)
        width, height = self.size
        stored_box = self._stored_box(box or (0, 0, width, height))
        left, top = (max(0, math.floor(edge / step)) for edge in stored_box[:2])
        right, bottom = (
            min(image.width, math.ceil(stored_box[2] / step)),
            min(image.height, math.ceil(stored_box[3] / step)),
        )
        pixels = np.empty((math.ceil((bottom - top) / factor), math.ceil((right - left) / factor), 3), np.uint8)
        # Strips keep the copies that Pillow makes small beside a scan of hundreds of megabytes.
        rows = max(1, STRIP_PIXELS // pixels.shape[1])
        for row in range(0, len(pixels), rows):
            strip = (left, top + row * factor, right, min(bottom, top + (row + rows) * factor))
            pixels[row : row + rows] = np.asarray(_to_srgb(image.reduce(factor, strip), self._profile))
        covered = (
            left * step,
            top * step,
            (left + pixels.shape[1] * factor) * step,
            (top + len(pixels) * factor) * step,
        )
        return _upright(pixels, self._orientation), self._upright_box(covered)

    def _mirrored(self, box: Box) -> Box:
        left, top, right, bottom = box
        if self._orientation in MIRRORED_ACROSS:
            left, right = self.size[0] - right, self.size[0] - left
        if self._orientation in MIRRORED_DOWN:
            top, bottom = self.size[1] - bottom, self.size[1] - top
        return left, top, right, bottom

    def _stored_box(self, box: Box) -> Box:
        left, top, right, bottom = self._mirrored(box)
        return (top, left, bottom, right) if self._orientation in SIDEWAYS else (left, top, right, bottom)

    def _upright_box(self, box: Box) -> Box:
        left, top, right, bottom = box
        return self._mirrored((top, left, bottom, right) if self._orientation in SIDEWAYS else box)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in SIDEWAYS:
        pixels = cv2.transpose(pixels)
    for axis, mirrored in enumerate((MIRRORED_DOWN, MIRRORED_ACROSS)):
        if orientation in mirrored:
            cv2.flip(pixels, axis, pixels)
    return pixels


def _scanner_scale(image: Image.Image) -> tuple[float | None, float]:
    """The `px_per_cm` and the `pixel_aspect`. A TIFF must not be loaded yet, since it then forgets its turn."""
    exif = image.getexif()
    across, down = (float(dpi) for dpi in image.info.get("dpi", (0, 0)))
    is_from_exif = isinstance(image, JpegImageFile) and image.info.get("jfif_unit") not in (1, 2)
    if is_from_exif and exif.get(ExifTags.Base.XResolution) and exif.get(ExifTags.Base.YResolution):
        # Pillow gives the first for both.
        down *= float(exif[ExifTags.Base.YResolution]) / float(exif[ExifTags.Base.XResolution])
    if exif.get(ExifTags.Base.Orientation) in SIDEWAYS:
        across, down = down, across
    across, down = round(across, 0), round(down, 0)
    is_photo = any(tag in exif or tag in exif.get_ifd(ExifTags.IFD.Exif) for tag in EXPOSURE_TAGS)
    if is_photo or not {across, down} <= SCANNER_DPI:
        return None, 1.0
    return across / 2.54, across / down


class _Decoded(NamedTuple):
    """An image that may be a reduced JPEG: `box` is the whole picture within it, and `size` is the file's own."""

    image: Image.Image
    box: Box
    size: tuple[int, int]

    @classmethod
    def whole(cls, image: Image.Image) -> _Decoded:
        return cls(image, (0, 0, *image.size), image.size)

    def thumbnail(self) -> np.ndarray:
        size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
        small = _eight_bit(self.image).resize(size, Image.Resampling.BILINEAR, self.box, reducing_gap=3)
        return np.asarray(small.convert("RGB"))


@contextmanager
def _decoding(source: ImageSource, side: int, framing: Framing) -> Iterator[_Decoded]:
    """The image, with enough pixels for that square. Whatever fails inside becomes an `UnreadableImage`."""
    try:
        if isinstance(source, np.ndarray):
            source = _from_array(source)
        if isinstance(source, Image.Image):
            if (contents := _unedited_file(source)) is None:
                yield _Decoded.whole(source)
                return
            source = contents
        with _open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            decoded = _Decoded.whole(image)
            # A JPEG decodes several times faster at 1/2, 1/4 or 1/8 of its size. A HEIC's draft is its thumbnail.
            if isinstance(image, JpegImageFile):
                least = _scaled(image.size, side / max(image.size)) if framing == "pad" else (side, side)
                if draft := image.draft(None, least):
                    decoded = decoded._replace(box=draft[1])
            if isinstance(image, TiffImageFile):
                _restore_colour_depth(image, source)
            yield decoded
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels; scale it down") from None
    except UnidentifiedImageError:
        raise UnreadableImage(f"not an image in a known format ({', '.join(FORMATS)})") from None
    except Exception as error:  # Decoders raise many types on damaged files.
        raise UnreadableImage(getattr(error, "strerror", None) or f"damaged ({error})") from error


def holds_image(file: Path) -> bool:
    """Whether a file's header is that of one picture in a known format, whatever the file is called."""
    # A named pipe would be read for ever, and `Path.is_file` raises in a folder that may not be entered.
    return os.path.isfile(file) and decoded_pixels(file) > 0  # noqa: PTH113


def decoded_pixels(source: Path | bytes) -> int:
    """About how many pixels finding a file's leaves will decode, from its header. It is 0 if that cannot be read."""
    try:
        with _open(source) as image:
            step = 2 if isinstance(image, JpegImageFile) else 1
            return math.ceil(image.width * image.height / step**2)
    except Exception:  # Decoders raise many types on files that are not theirs.
        return 0


@cache
def _set_up_pillow() -> None:
    """Pillow has these settings only for the whole process, so they wait until leafnet first opens a file."""
    pillow_heif.register_heif_opener()
    # Pillow's own limit would refuse a 1200 dpi A4 scan; MAX_PIXELS is enforced from the header instead.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", rf"Image size .* exceeds limit of {MAX_PIXELS} ", Image.DecompressionBombWarning)


@contextmanager
def _open(source: str | os.PathLike[str] | bytes) -> Iterator[Image.Image]:
    _set_up_pillow()
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else Path(source), formats=FORMATS) as image:
        if isinstance(image, TiffImageFile):
            kinds = [page.getexif().get(ExifTags.Base.NewSubfileType, 0) for page in ImageSequence.Iterator(image)]
            image.seek(0)
            if kinds[0] & PREVIEW_OR_MASK:
                raise UnreadableImage("a camera raw file, or a TIFF that starts with a preview; export it as a JPEG")
            if (pages := sum(not kind & PREVIEW_OR_MASK for kind in kinds)) > 1:
                raise UnreadableImage(f"a TIFF of {pages} pages; save each page as a file of its own")
        yield image


def _unedited_file(image: Image.Image) -> bytes | None:
    """The file of a JPEG or TIFF that is still as `Image.open` gave it. These two decode differently from a file."""
    is_jpeg = isinstance(image, JpegImageFile) and image.tell() == 0
    if not (is_jpeg or (isinstance(image, TiffImageFile) and not image.is_animated)):
        return None
    assert isinstance(image, ImageFile)
    if image.tile and image.fp:  # No pixel has been read, so none was edited.
        with FILE_POSITION:
            image.fp.seek(0)
            return image.fp.read()
    try:
        contents = Path(os.fsdecode(image.filename)).read_bytes()
        with _open(contents) as saved:
            return contents if saved.tobytes() == image.tobytes() and saved.getexif() == image.getexif() else None
    except OSError:
        return None


def _unused_bits(brightest: int) -> int:
    """Cameras store 8 to 14 bits in 16 without saying so. The depth is the least that holds the brightest sample."""
    return 16 - next(bits for bits in SENSOR_BITS if brightest < 1 << bits)


def _restore_colour_depth(image: TiffImageFile, source: str | os.PathLike[str] | bytes) -> None:
    """Pillow keeps only the high byte of 16-bit colour, which is nearly black where fewer bits are used."""
    if image.mode not in ("RGB", "RGBA") or image.tag_v2[ExifTags.Base.BitsPerSample][0] != 16:
        return
    pixels = np.array(image)
    if not _unused_bits(int(pixels[..., :3].max()) << 8):
        return
    # Decoding in the opposite byte order gives the low bytes.
    opposite = {"16L": "16B", "16B": "16L", "16N": "16B" if sys.byteorder == "little" else "16L"}
    with _open(source) as low:
        assert isinstance(low, TiffImageFile)
        for number, tile in enumerate(low.tile):
            assert isinstance(tile.args, tuple)
            bands, _, order = tile.args[0].partition(";")
            if order not in opposite:
                raise UnreadableImage("16-bit colour in separate planes; save it with 8 bits")
            low.tile[number] = tile._replace(args=(f"{bands};{opposite[order]}", *tile.args[1:]))
        samples = pixels[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., :3]
    pixels[..., :3] = samples >> (8 - _unused_bits(int(samples.max())))
    image.paste(Image.fromarray(pixels))


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (3,), (4,)):
        raise UnreadableImage(f"an array must be uint8 [height, width, RGB], not {pixels.dtype} {list(pixels.shape)}")
    return Image.fromarray(pixels)


def _scaled(size: tuple[int, int], factor: float) -> tuple[int, int]:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def _square(image: Image.Image, side: int, framing: Framing) -> np.ndarray:
    image.load()  # TIFF turns itself upright as it loads, so the orientation is read afterwards.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    profile = image.info.get("icc_profile")
    # Shrinking comes first, so that colour and orientation cost the same for a scan as for a thumbnail.
    small = _to_srgb(_shrink(_eight_bit(image), side, framing), profile)
    pixels = _upright(np.array(small), orientation)
    return _pad(pixels, side) if framing == "pad" else pixels


def _eight_bit(image: Image.Image) -> Image.Image:
    """Bring any mode to L, RGB or CMYK, with transparency laid on white."""
    if image.mode == "F":
        raise UnreadableImage("floating-point pixels have no fixed white level; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        samples = np.asarray(image)
        if samples.min() < 0 or samples.max() > 65535:
            raise UnreadableImage("signed or 32-bit pixels have no fixed white level; save it with 8 or 16 bits")
        grey = (samples >> (8 - _unused_bits(int(samples.max())))).astype(np.uint8)
        # Pillow applies a TIFF's WhiteIsZero only up to 8 bits.
        is_negative = (
            isinstance(image, TiffImageFile) and image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0
        )
        return Image.fromarray(255 - grey if is_negative else grey)
    if image.has_transparency_data:
        layer = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        paper = Image.new(layer.mode[:-1], image.size, "white")
        paper.paste(layer, mask=layer)
        return paper
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("L" if image.mode == "1" else "RGB")


def _shrink(image: Image.Image, side: int, framing: Framing) -> Image.Image:
    width, height = image.size
    short = min(width, height)
    box = ((width - short) / 2, (height - short) / 2, (width + short) / 2, (height + short) / 2)
    size = _scaled(image.size, side / max(width, height)) if framing == "pad" else (side, side)
    return image.resize(size, Image.Resampling.BILINEAR, box if framing == "crop" else None, reducing_gap=3)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and (transform := _srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=8)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Building it costs more than applying it to a small picture. With no pixel cache, threads may share it."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError:
        return None  # A profile that does not fit the pixels is ignored, as image viewers do.


def border_colour(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0))


def _pad(pixels: np.ndarray, side: int) -> np.ndarray:
    height, width, _ = pixels.shape
    square = np.full((side, side, 3), border_colour(pixels), dtype=np.uint8)
    top, left = (side - height) // 2, (side - width) // 2
    square[top : top + height, left : left + width] = pixels
    return square


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None, ahead: int = 32
) -> Iterator[Result]:
    """Map in order, a bounded distance ahead of the reader, so that memory stays flat.

    Threads suffice because Pillow releases the GIL, and they behave alike on every system and in notebooks.
    """
    workers = min(usable_cores(), 16) if workers is None else max(workers, 1)
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead + workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
