"""Writes reference.json. Run from the project's root, in an environment that has transformers and torchvision:

python -m tests.samples.make_reference
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from tests.samples import examples
from tests.samples.examples import CONVERSATIONS, PAIR, SMOLLM, SMOLVLM, TEXTS, compute_checksum

# transformers finds the assistant's tokens only through {% generation %}, which neither model's template has.
GENERATION_TAG_TEMPLATES = {
    SMOLLM: "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>{{ '\n' }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{{ '\n' }}{% endfor %}",
    SMOLVLM: "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end_of_utterance>{% endgeneration %}{% else %}{{ m.content }}<end_of_utterance>"
    "{% endif %}{{ '\n' }}{% endfor %}",
}
QWEN = {
    "qwen2_vl": (hf.Qwen2VLProcessor, hf.Qwen2VLModel),
    "qwen2_5_vl": (hf.Qwen2_5_VLProcessor, hf.Qwen2_5_VLModel),
    "qwen3_vl": (hf.Qwen3VLProcessor, hf.Qwen3VLModel),
    "qwen3_vl_moe": (hf.Qwen3VLProcessor, hf.Qwen3VLMoeModel),
    "qwen2_5_omni": (hf.Qwen2_5OmniProcessor, hf.Qwen2_5OmniThinkerForConditionalGeneration),
    "qwen3_omni_moe": (hf.Qwen3OmniMoeProcessor, hf.Qwen3OmniMoeThinkerForConditionalGeneration),
}


def tokenize_conversations(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    for messages in CONVERSATIONS:
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        marked = tokenizer.apply_chat_template(
            messages, chat_template=GENERATION_TAG_TEMPLATES[name], return_assistant_tokens_mask=True
        )
        assert marked["input_ids"] == ids
        yield {"ids": ids, "mask": "".join(map(str, marked["assistant_masks"]))}


@torch.no_grad()
def compute_logprob(model, ids, mask, **media):
    table = model(input_ids=torch.tensor([ids]), **media).logits[0].log_softmax(-1)
    return round(sum(table[index - 1, ids[index]].item() for index in range(1, len(ids)) if int(mask[index])), 4)


def compute_scores(tokenizer, conversations):
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    results = {"conversation": [compute_logprob(model, **chat) for chat in conversations[:2]]}
    ids = [*tokenizer.encode(TEXTS[0]), tokenizer.eos_token_id]
    results["plaintext"] = compute_logprob(model, ids, "1" * len(ids))
    for side in ("chosen", "rejected"):
        ids = tokenizer.encode(PAIR["prompt"] + PAIR[side])
        results[side] = compute_logprob(model, ids, ("0" * len(tokenizer.encode(PAIR["prompt"]))).ljust(len(ids), "1"))
    return results


def run_processor(processor, case, **options):
    text = processor.apply_chat_template(examples.build_case_messages(case), tokenize=False)
    media = {
        "images": [examples.make_image(*size) for size in case.get("images", [])],
        "videos": [np.zeros((frames, height, width, 3), np.uint8) for width, height, frames in case.get("videos", [])],
        "audio": [np.zeros(samples, np.float32) for samples in case.get("audios", [])],
    }
    if media["videos"]:
        clips = [{"fps": case["fps"], "total_num_frames": n, "frames_indices": [*range(n)]} for *_, n in case["videos"]]
        options |= {"video_metadata": clips, "do_sample_frames": False, "fps": case["fps"]}
    return processor(text=[text], return_tensors="pt", **{k: items for k, items in media.items() if items}, **options)


def build_smolvlm_references():
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM)
    for case in examples.list_cases("smolvlm"):
        yield {"input_ids": compute_checksum(run_processor(processor, case)["input_ids"][0].tolist())}


def compute_image_score():
    """Score a response to an image without tile splitting, as a video's frame is encoded."""
    processor, (question, response) = hf.AutoProcessor.from_pretrained(SMOLVLM), examples.ABOUT_DISC
    text = processor.apply_chat_template(
        examples.make_conversation([examples.make_part("image"), examples.make_part(question)], response)
    )
    inputs = processor(text=text.rstrip(), images=[examples.draw_disc()], do_image_splitting=False, return_tensors="pt")
    ids, label_mask = inputs.input_ids[0].tolist(), "1" * (len(processor.tokenizer.encode(f" {response}")) + 1)
    model = hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    return compute_logprob(model, ids, label_mask.rjust(len(ids), "0"), pixel_values=inputs.pixel_values)


def build_qwen_references(family, directory):
    processor_class, model_class = QWEN[family]
    examples.write_qwen(directory, family)
    videos = hf.Qwen3VLVideoProcessor if family.startswith("qwen3_vl") else hf.Qwen2VLVideoProcessor
    parts = {
        "tokenizer": hf.PreTrainedTokenizerFast.from_pretrained(directory),
        "image_processor": hf.Qwen2VLImageProcessor.from_pretrained(directory),
        "video_processor": videos.from_pretrained(directory),
    }
    omni = {"feature_extractor": hf.WhisperFeatureExtractor.from_pretrained(directory)} if "omni" in family else {}
    processor = processor_class(**parts, **omni, chat_template=examples.TEMPLATE)
    config = hf.AutoConfig.from_pretrained(directory)
    model = object.__new__(model_class)  # positions need no weights
    vars(model).update(config=config.thinker_config if omni else config, spatial_merge_size=2)
    for case in examples.list_cases(family):
        inputs = run_processor(processor, case, **({} if omni else {"return_mm_token_type_ids": True}))
        grids = {f"{kind}_grid_thw": inputs.get(f"{kind}_grid_thw") for kind in ("image", "video")}
        audio_lengths = inputs["feature_attention_mask"].sum(-1) if "audios" in case else None
        if omni:
            extra = {"audio_seqlens": audio_lengths, "second_per_grids": inputs.get("video_second_per_grid")}
        else:
            extra = {name: inputs[name] for name in ("mm_token_type_ids", "second_per_grid_ts") if name in inputs}
        positions, _ = model.get_rope_index(inputs.input_ids, attention_mask=inputs.attention_mask, **grids, **extra)
        yield {
            "input_ids": compute_checksum(inputs.input_ids[0].tolist()),
            "position_ids": compute_checksum([[round(float(value), 2) for value in row] for row in positions[:, 0]]),
            **{name.replace("_thw", "s"): [] if grid is None else grid.tolist() for name, grid in grids.items()},
            "audio_grids": [] if audio_lengths is None else audio_lengths[:, None].tolist(),
        }


smol = hf.AutoTokenizer.from_pretrained(SMOLLM)
bert = hf.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
reference = {name: list(tokenize_conversations(name)) for name in GENERATION_TAG_TEMPLATES}
reference["plaintext"] = [smol.encode(text, add_special_tokens=False) for text in TEXTS]
reference["classification"] = [bert.encode(TEXTS[0], truncation=True, max_length=length) for length in (2048, 5)]
reference["smolvlm"] = list(build_smolvlm_references())
for family in QWEN:
    with tempfile.TemporaryDirectory() as directory:
        reference[family] = list(build_qwen_references(family, Path(directory)))
reference["scores"] = compute_scores(smol, reference[SMOLLM]) | {"image": compute_image_score()}
lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in reference.items())
Path(__file__).with_name("reference.json").write_text(f"{{\n{lines}\n}}\n")
