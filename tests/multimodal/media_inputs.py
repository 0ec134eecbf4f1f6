"""Generated images and audio, and the messages that contain them."""

import base64
import io
import wave

import numpy as np
from PIL import Image, ImageDraw


def draw_shape(colour="red", kind="circle", size=(512, 512)):
    image, (width, height) = Image.new("RGB", size, "white"), size
    box, draw = (width // 5, height // 5, width * 4 // 5, height * 4 // 5), ImageDraw.Draw(image)
    (draw.ellipse if kind == "circle" else draw.rectangle)(box, fill=colour)
    return image


def make_noise_image(seed, size=(64, 48)):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (size[1], size[0], 3), np.uint8))


def encode_image(image, file_format="PNG", **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def make_tone_wav(frequency=440, seconds=1, rate=16000, channels=1):
    """Return the bytes of a WAV file with a sine tone."""
    samples = 16384 * np.sin(2 * np.pi * frequency * np.arange(int(seconds * rate)) / rate)
    with wave.open(file := io.BytesIO(), "wb") as wav_file:
        wav_file.setparams((channels, 2, rate, 0, "NONE", ""))
        wav_file.writeframes(samples.astype("<i2").repeat(channels).tobytes())
    return file.getvalue()


def to_data_url(source):
    data = source if isinstance(source, bytes) else encode_image(source)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def make_image_part(source, **options):
    """Build a content part from a PIL image, a file's bytes or a URL."""
    return {
        "type": "image_url",
        "image_url": {"url": source if isinstance(source, str) else to_data_url(source), **options},
    }


def make_audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


def make_user_message(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
