import base64
import io
import random

import numpy as np
import pytest
import soundfile
from PIL import ExifTags, Image

from server.errors import RequestError
from server.http.http_errors import get_error_status
from server.ipc.tokenizer_messages import MAX_MEDIA_BYTES, DecodeMediaRequest
from server.multimodal.media_decoding import decode_media, open_image, read_data_url
from tests.multimodal.media_inputs import draw_shape, encode_image, make_noise_image, make_tone_wav, to_data_url


def decode_samples(data, rate=16000):
    return np.frombuffer(decode_media(DecodeMediaRequest("audio", data, sample_rate=rate)).data, np.float32)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_each_format_gives_its_pixels(file_format):
    image = open_image(encode_image(draw_shape(size=(60, 40)), file_format))
    assert image.mode == "RGB" and image.size == (60, 40)
    assert np.allclose([image.getpixel((30, 20)), image.getpixel((0, 0))], [(255, 0, 0), (255,) * 3], atol=20)


@pytest.mark.parametrize(("orientation", "stored"), [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")])
@pytest.mark.parametrize("file_format", ["PNG", "JPEG"])
def test_exif_orientation_is_applied(file_format, orientation, stored):
    upright, exif = Image.new("RGB", (64, 32), "white"), Image.Exif()
    upright.paste("black", (0, 0, 16, 16))
    exif[ExifTags.Base.Orientation] = orientation
    decoded = open_image(encode_image(upright.transpose(Image.Transpose[stored]), file_format, exif=exif))
    assert np.allclose(np.asarray(decoded), np.asarray(upright), atol=8)


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), {}, (255, 127, 127)),
        (Image.new("LA", (4, 4), (0, 0)), {}, (255, 255, 255)),
        (Image.new("P", (4, 4), 0), {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGB", (4, 4), (1, 2, 3)), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (Image.new("I;16", (4, 4), 0x4000), {}, (64, 64, 64)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), {"file_format": "JPEG"}, (0, 255, 255)),
    ],
)
def test_every_mode_is_composited_onto_white(image, options, colour):
    assert open_image(encode_image(image, **options)).getpixel((1, 1)) == colour


def test_the_digest_follows_the_pixels_and_not_the_file():
    def compute_digest(image, file_format="PNG", low=False):
        return decode_media(DecodeMediaRequest("image", encode_image(image, file_format), low)).digest

    changed, reshaped = make_noise_image(1), Image.frombytes("RGB", (48, 64), make_noise_image(1).tobytes())
    changed.putpixel((63, 47), (1, 2, 3))
    assert compute_digest(make_noise_image(1)) == compute_digest(make_noise_image(1), "BMP")
    assert (
        len(
            {
                compute_digest(make_noise_image(1)),
                compute_digest(changed),
                compute_digest(reshaped),
                compute_digest(make_noise_image(1), low=True),
            }
        )
        == 4
    )


@pytest.mark.parametrize(
    ("size", "low", "reduced"),
    [((2400, 1800), False, (2048, 1536)), ((900, 5000), False, (738, 4096)), ((800, 600), True, (512, 384))],
)
def test_a_large_image_is_scaled_down(size, low, reduced):
    media = decode_media(DecodeMediaRequest("image", encode_image(Image.new("1", size)), low))
    assert (media.width, media.height) == reduced and len(media.data) == 3 * reduced[0] * reduced[1]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (lambda: b"", "not an image"),
        (lambda: b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not an image"),
        (lambda: encode_image(make_noise_image(1), "EPS"), "not an image"),
        (lambda: encode_image(make_noise_image(1), "TIFF"), "not an image"),
        (lambda: encode_image(make_noise_image(1))[:4000], "truncated"),
        (lambda: encode_image(make_noise_image(1), "JPEG")[:1200], "truncated"),
        (lambda: make_bmp_declaring_size(9000, 8000), "9000 by 8000, and the limit is 64,000,000"),
        (lambda: make_bmp_declaring_size(60000, 60000), "limit of 64,000,000"),
        (lambda: encode_image(Image.new("1", (402, 2))), "at most 200 times"),
        (lambda: encode_image(make_noise_image(1)) + bytes(MAX_MEDIA_BYTES), "limit is 20,971,520"),
        (lambda: "data:image/png;base64", "no comma"),
        (lambda: "data:image/png;base64,a$é", "not valid base64"),
    ],
)
def test_a_bad_image_is_rejected_with_its_cause(source, reason):
    with pytest.raises(RequestError, match=reason) as raised:
        decode_media(DecodeMediaRequest("image", source()))
    assert get_error_status(raised.value) == 400


def make_bmp_declaring_size(width, height):
    """A small file whose header names this size."""
    data = encode_image(make_noise_image(1), "BMP")
    return data[:18] + width.to_bytes(4, "little") + height.to_bytes(4, "little") + data[26:]


def test_a_corrupt_file_is_decoded_or_rejected():
    rng, rejected_count = random.Random(1), 0
    files = [
        ("image", encode_image(make_noise_image(1, (9, 7)), file_format))
        for file_format in ("PNG", "JPEG", "WEBP", "GIF", "BMP")
    ]
    for kind, valid_file in [*files, ("audio", make_tone_wav(seconds=0.2))] * 30:
        data = bytearray(valid_file)
        data[rng.randrange(60)] ^= 1 << rng.randrange(4)
        try:
            media = decode_media(DecodeMediaRequest(kind, bytes(data)))
            assert len(media.data) == media.width * media.height * (3 if kind == "image" else 4) > 0
        except RequestError:
            rejected_count += 1
    assert 0 < rejected_count < 180


def test_data_urls_as_encoders_write_them():
    data = encode_image(make_noise_image(1)) + b"\xff"
    assert read_data_url(to_data_url(data)) == data
    assert read_data_url("DATA:;BASE64," + base64.encodebytes(data).decode()) == data
    assert read_data_url("data:text/plain;base64," + base64.urlsafe_b64encode(data).decode().rstrip("=")) == data
    assert read_data_url(to_data_url(data).replace("+", "%2B")) == data
    assert read_data_url("data:," + "".join(f"%{byte:02x}" for byte in data)) == data


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44100, 2), (48000, 1)])
def test_audio_becomes_mono_at_the_models_sample_rate(rate, channels):
    assert np.allclose(
        decode_samples(make_tone_wav(rate=rate, channels=channels)), decode_samples(make_tone_wav()), atol=1e-3
    )


def test_mp3_gives_nearly_the_samples_that_were_encoded():
    expected = decode_samples(make_tone_wav())
    soundfile.write(file := io.BytesIO(), expected, 16000, format="MP3")
    assert np.abs(decode_samples(file.getvalue()) - expected).mean() < 0.02


@pytest.mark.parametrize(("subtype", "file_format"), [("FLOAT", "WAV"), ("PCM_24", "WAVEX"), ("PCM_U8", "WAV")])
def test_each_kind_of_wav_gives_the_same_samples(subtype, file_format):
    soundfile.write(file := io.BytesIO(), decode_samples(make_tone_wav()), 16000, subtype, format=file_format)
    assert np.allclose(decode_samples(file.getvalue()), decode_samples(make_tone_wav()), atol=0.01)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"OggS" + bytes(100), "not a WAV or MP3"),
        (b"ID3" + bytes(100), "corrupt"),
        (make_tone_wav()[:30], "truncated"),
        (make_tone_wav(seconds=0.01), "must last 0.1 to 600"),
        (make_tone_wav(seconds=601, rate=10), "lasts 601.00 seconds"),
        (make_tone_wav(seconds=0.1, rate=200_000), "limit is 192000"),
    ],
    ids=range(6),
)
def test_bad_audio_is_rejected_with_its_cause(data, reason):
    with pytest.raises(RequestError, match=reason):
        decode_samples(data)
