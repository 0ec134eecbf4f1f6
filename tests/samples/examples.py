"""Records and synthetic model configs shared by the tests and make_reference.py. Imports nothing from the server."""

import base64
import io
import json
import wave
import zlib

from PIL import Image, ImageDraw

SMOLLM, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"


def make_conversation(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def compute_checksum(value):
    return zlib.crc32(json.dumps(value).encode())


CONVERSATIONS = [
    make_conversation("Why is the sky blue?", "Air scatters blue light more than red."),
    make_conversation(
        "Say: assistant\nassistant\n", "assistant\nI am the assistant.", "Assistant: again", "Assistant: assistant"
    ),
    make_conversation("Same", "Same", "Same", "Same", system="Same"),
    make_conversation(
        "Traduis 🙂 龘", "Voilà : 🙂龘", "a[0] < 2?", "Yes, a[0] < 2.\n\n```py\nx = [1]\n```\n", system="Be brief."
    ),
    make_conversation("Spaces", "  before and after  ", "Lines", "\n\nbefore", "A last question, with no answer"),
    make_conversation("Count", "1, 2, 3"),
]
TEXTS = ["The cat sat on the mat, and then it slept.", "  naïve café 🙂\r\n\tend\n"]
ABOUT_DISC = ["What colour is the circle?", "The circle is red."]
PAIR = {"prompt": "The capital of France is", "chosen": " Paris.", "rejected": " a kind of cheese."}


def make_image(width, height, colour="red"):
    return Image.new("RGB", (width, height), colour)


def draw_disc():
    image = make_image(512, 512, "white")
    ImageDraw.Draw(image).circle((256, 256), 180, "red")
    return image


def to_data_url(image, **options):
    image.save(file := io.BytesIO(), "JPEG" if options else "PNG", **options)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def make_audio_url(samples, rate=16_000):
    with wave.open(file := io.BytesIO(), "wb") as wav_file:
        wav_file.setparams((1, 2, rate, 0, "NONE", ""))
        wav_file.writeframes(bytes(2 * samples))
    return f"data:audio/wav;base64,{base64.b64encode(file.getvalue()).decode()}"


def make_part(kind):
    return {"type": kind if kind in ("image", "video", "audio") else "text", "text": kind}


# Each case has its messages' parts, image sizes, videos as (width, height, frames), and audio lengths in samples.
IMAGE_CASES = [
    {"turns": [["image", "What is it?"], ["Red."]], "images": [(640, 480)]},
    {"turns": [["See ", "image", "image"], ["Two."], ["image"], ["One."]], "images": [(30, 200), (99, 99), (999, 251)]},
]
VIDEO_CASES = [
    {"turns": [["video", "image", "So?"], ["Yes."]], "images": [(70, 42)], "videos": [(320, 240, 5)], "fps": 2},
    {"turns": [["video"], ["A"], ["Or ", "video"], ["B"]], "videos": [(20, 50, 24), (1400, 900, 2)], "fps": 3},
    {"turns": [["video"], ["Slow."]], "videos": [(64, 64, 8)], "fps": 0.5},
]
AUDIO_CASES = [
    {"turns": [["audio", "image", "And?"], ["No."]], "images": [(70, 42)], "audios": [37_123]},
    {"turns": [["audio"], ["Hush."]], "audios": [16_001]},
]
FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen2_5_omni", "qwen3_omni_moe"]


def list_cases(family):
    return IMAGE_CASES if family == "smolvlm" else IMAGE_CASES + VIDEO_CASES + AUDIO_CASES * ("omni" in family)


def build_case_messages(case):
    return make_conversation(*([make_part(kind) for kind in turn] for turn in case["turns"]))


TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_token": "<|audio_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
    "eos_token": "<|end|>",
}
TEMPLATE = """{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}
{%- for p in m.content %}{% if p.type == 'text' %}{{ p.text }}
{%- elif p.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>
{%- else %}<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|end|>{% endfor %}"""


def write_qwen(directory, family):
    """Write the config of a synthetic model of `family`, whose vocabulary is the ASCII characters and one merge."""
    words = [*map(chr, range(32, 127)), " <", *TOKENS.values()]
    ids = {name: words.index(text) for name, text in TOKENS.items()}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    added = [{"id": ids[name], "content": text, **flags} for name, text in TOKENS.items()]
    model = {"type": "BPE", "vocab": {word: id for id, word in enumerate(words)}, "merges": [[" ", "<"]]}
    patch = 16 if family.startswith("qwen3") else 14
    vision = {"patch_size": patch, "merge_size": 2, "temporal_patch_size": 2}
    suffix = "index" if family == "qwen2_5_omni" else "id"
    config = {f"{kind}_token_{suffix}": ids[f"{kind}_token"] for kind in ("image", "video", "audio")} | {
        "vision_start_token_id": ids["vision_bos_token"],
        "audio_start_token_id": ids["audio_bos_token"],
        "vision_config": {"spatial_merge_size": 2, "tokens_per_second": 2},
        "position_id_per_seconds": 13 if family == "qwen3_omni_moe" else 25,
    }
    files = {
        "tokenizer.json": {"version": "1.0", "added_tokens": added, "model": model},
        "tokenizer_config.json": {"chat_template": TEMPLATE, "pad_token": "<|end|>", **TOKENS},
        "config.json": {"model_type": family} | ({"thinker_config": config} if "omni" in family else config),
        "preprocessor_config.json": vision | {"min_pixels": 12_544, "max_pixels": 200_000, "chunk_length": 5},
        "video_preprocessor_config.json": vision | {"size": {"shortest_edge": 60_000, "longest_edge": 300_000}},
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return directory
