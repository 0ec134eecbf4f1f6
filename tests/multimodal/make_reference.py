"""Writes reference.json. It needs torch and transformers: `python -m tests.multimodal.make_reference`."""

import itertools
import json
from pathlib import Path

from tests.multimodal.media_inputs import draw_shape

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
REFERENCE = Path(__file__).with_name("reference.json")
QUESTION = "What colour is the shape?"
# A pair of numbers is an image of that size. Each case also says whether its images are tiled.
SIZES = [(64, 64), (640, 480), (480, 640), (2048, 513), (2048, 512), (1000, 251), (4000, 3000), (600, 3), (900, 5000)]
CHATS = {
    **{f"{w}x{h}": (True, [("user", [(w, h), "Describe it."])]) for w, h in SIZES},
    "low": (False, [("user", [(640, 480), "Describe it."])]),
    "text first": (True, [("system", ["Be brief."]), ("user", ["Compare ", (90, 30), (30, 90), "\nplease."])]),
    "turns": (False, [("user", [(64, 64)]), ("assistant", ["A circle."]), ("user", ["And this?", (70, 64)])]),
    "no picture": (True, [("user", ["Hello"])]),
}


def run_length_encode(ids):
    return " ".join(f"{id}*{n}" if (n := len(list(run))) > 1 else str(id) for id, run in itertools.groupby(ids))


def main():
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(MODEL)

    def build_inputs(tiled, turns):
        def build_part(text_or_size):
            return {"type": "text", "text": text_or_size} if isinstance(text_or_size, str) else {"type": "image"}

        messages = [{"role": role, "content": list(map(build_part, parts))} for role, parts in turns]
        images = [draw_shape(size=size) for _, parts in turns for size in parts if not isinstance(size, str)]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        return processor(text=text, images=images or None, do_image_splitting=tiled, return_tensors="pt")

    ids = {name: run_length_encode(build_inputs(*chat)["input_ids"][0].tolist()) for name, chat in CHATS.items()}
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**build_inputs(False, [("user", [(512, 512), QUESTION])]), **options)
    tokens = output.sequences[0, -len(output.logits) :].tolist()
    logprobs = [round(row[0].log_softmax(0)[token].item(), 4) for row, token in zip(output.logits, tokens, strict=True)]
    response = {"text": processor.decode(tokens, skip_special_tokens=True), "logprobs": logprobs}
    REFERENCE.write_text(json.dumps({"ids": ids, "red circle": response}, indent=1) + "\n")


if __name__ == "__main__":
    main()
