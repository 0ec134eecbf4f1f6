"""Decode a client's image or audio file, within limits, into RGB pixels or PCM samples. The engine sees only those."""

import binascii
import hashlib
import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote_to_bytes

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import InvalidRequestError, RequestError
from ..ipc.engine_messages import DecodedMedia
from ..ipc.tokenizer_messages import MAX_MEDIA_BYTES, DecodeMediaRequest
from .placeholders import scale_to_long_edge

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow runs external programs for some other formats
AUDIO_SIGNATURE_PATTERN = re.compile(rb"RIFF....WAVE|ID3|\xff[\xe0-\xff]", re.DOTALL)  # WAV, MP3 tag, MP3 frame
MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200
MAX_EDGE, LOW_DETAIL_MAX_EDGE = 2048, 512  # a larger image is scaled down to the area of this square
MIN_AUDIO_SECONDS, MAX_AUDIO_SECONDS = 0.1, 600
MAX_SAMPLE_RATE = 192_000


def decode_media(request: DecodeMediaRequest) -> DecodedMedia:
    data = read_data_url(request.source) if isinstance(request.source, str) else request.source
    if request.modality == "audio":
        samples = _resample_audio(*read_audio(data), request.sample_rate)
        width, height, values = len(samples), 1, samples.tobytes()
    else:
        image = _downscale_image(open_image(data), LOW_DETAIL_MAX_EDGE if request.low_detail else MAX_EDGE)
        width, height, values = image.width, image.height, image.tobytes()
    digest = hashlib.sha256(f"{request.modality} {width} {height} {request.low_detail} ".encode())
    digest.update(values)
    return DecodedMedia(request.modality, width, height, request.low_detail, values, digest.digest())


def read_data_url(url: str) -> bytes:
    """Return the bytes of a data: URL. Its media type is ignored, since clients often send a wrong one."""
    header, comma, body = url.partition(",")
    if not comma or not header.lower().startswith("data:"):
        raise _build_media_error("The data: URL has no comma before its data.")
    data = unquote_to_bytes(body)
    if not header.lower().endswith(";base64"):
        return data
    # Accept line breaks, missing padding and the URL-safe alphabet.
    data = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        raise _build_media_error("The data is not valid base64.") from None


def open_image(data: bytes) -> Image.Image:
    """Decode the first frame to RGB, applying the EXIF orientation and compositing transparency onto white."""
    with _check_decoding(data, "image"):
        try:
            image: Image.Image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        except UnidentifiedImageError:
            raise _build_media_error(
                f"The file is not an image in one of these formats: {', '.join(IMAGE_FORMATS)}."
            ) from None
        except Image.DecompressionBombError:
            raise _build_media_error(f"The image has more than the limit of {MAX_PIXELS:,} pixels.") from None
        size_text = f"The image is {image.width} by {image.height}"
        if image.width * image.height > MAX_PIXELS:
            raise _build_media_error(f"{size_text}, and the limit is {MAX_PIXELS:,} pixels.")
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise _build_media_error(f"{size_text}, and one side may be at most {MAX_ASPECT_RATIO} times the other.")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit greyscale, which convert() would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if not image.has_transparency_data:
            return image.convert("RGB")
        image, background = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        background.paste(image, mask=image)
        return background


def read_audio(data: bytes) -> tuple[NDArray[np.float32], int]:
    """Return the mono samples of an audio file and their sample rate."""
    import soundfile  # imported on first use, since few models take audio

    if not AUDIO_SIGNATURE_PATTERN.match(data):
        raise _build_media_error("The audio is not a WAV or MP3 file.")
    with _check_decoding(data, "audio"), soundfile.SoundFile(io.BytesIO(data)) as audio_file:
        rate, seconds = audio_file.samplerate, audio_file.frames / audio_file.samplerate
        if rate > MAX_SAMPLE_RATE:
            raise _build_media_error(f"The audio's sample rate is {rate} Hz, and the limit is {MAX_SAMPLE_RATE} Hz.")
        if not MIN_AUDIO_SECONDS <= seconds <= MAX_AUDIO_SECONDS:
            raise _build_media_error(
                f"The audio lasts {seconds:.2f} seconds, and must last {MIN_AUDIO_SECONDS} to {MAX_AUDIO_SECONDS}."
            )
        channels = np.nan_to_num(audio_file.read(audio_file.frames, dtype="float32", always_2d=True))
        return channels.clip(-1, 1).mean(axis=1), rate


def _downscale_image(image: Image.Image, edge: int) -> Image.Image:
    """Limit the area to `edge` squared. The long edge becomes a multiple of `edge`, which preserves the tile grid."""
    if image.width * image.height <= edge * edge:
        return image
    long_edge = edge * math.isqrt(max(image.size) // min(image.size))
    return image.resize(scale_to_long_edge(*image.size, long_edge), Image.Resampling.LANCZOS)


def _resample_audio(samples: NDArray[np.float32], rate: int, target_rate: int) -> NDArray[np.float32]:
    if rate == target_rate:
        return samples
    sample_count = len(samples) * target_rate // rate
    return np.fft.irfft(np.fft.rfft(samples, norm="forward"), sample_count, norm="forward").astype(np.float32)


@contextmanager
def _check_decoding(data: bytes, modality: str) -> Iterator[None]:
    """Check the file size, and convert the decoder's exceptions to request errors."""
    if len(data) > MAX_MEDIA_BYTES:
        raise _build_media_error(f"The {modality} has {len(data):,} bytes, and the limit is {MAX_MEDIA_BYTES:,}.")
    try:
        with warnings.catch_warnings(action="ignore"):  # warnings would write file content to the log
            yield
    except (RequestError, MemoryError):
        raise
    except Exception:  # a decoder can raise any exception
        raise _build_media_error(f"The {modality} is corrupt or truncated.") from None


def _build_media_error(message: str) -> RequestError:
    return InvalidRequestError(message, "messages", "invalid_media")
