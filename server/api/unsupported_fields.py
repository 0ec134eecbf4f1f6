"""Constraints that OpenAI or another server defines and this one cannot honour.

Each table maps a field to its neutral values. Null is always neutral, and any other value is a 400. A nested table
describes the members of an object. Hints, and parameters that only tune a sampler listed here, are in no table.
"""

from collections.abc import Mapping
from typing import Any

from ..errors import build_unsupported_error

NeutralValues = Mapping[str, "tuple[Any, ...] | NeutralValues"]

GENERATION_FIELDS: NeutralValues = {
    # llama-server
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "reasoning_control": (False,),
    "reasoning_format": ("auto", "deepseek"),
    "repeat_last_n": (64,),
    "response_fields": ([],),
    "return_tokens": (False,),
    "samplers": ([],),
    "t_max_predict_ms": (-1, 0),
    "t_max_prompt_ms": (-1, 0),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
    # vLLM
    "add_generation_prompt": (True,),
    "add_special_tokens": (True,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "documents": ([],),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "stop_token_ids": ([],),
    "structural_tag": (),
    "structured_outputs": {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    },
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    # SGLang
    "custom_logit_processor": (),
    "lora_path": (),
    "min_new_tokens": (0,),
    "no_stop_trim": (False,),
    "return_hidden_states": (False,),
    "separate_reasoning": (True,),
    "session_params": (),
    "stop_regex": ([],),
    # TGI
    "guideline": (),
    "max_new_tokens": (),
    "stop_sequences": ([],),
    "tool_prompt": ("",),
    "top_n_tokens": (0,),
    "watermark": (False,),
    # Ollama and llama-cpp-python
    "format": ("",),
    "mirostat_mode": (0,),
    "num_predict": (-1,),
    "tfs_z": (1,),
    "top_a": (0,),
}

CHAT_FIELDS: NeutralValues = {
    **GENERATION_FIELDS,
    "add_special_tokens": (False,),  # a chat prompt has only those that its template writes
    "audio": (),
    "best_of": (1,),
    "echo": (False,),
    "modalities": (["text"],),
    "moderation": (),
    "reasoning": {"exclude": (False,)},
}

# llama.vim always sends these. Ignoring them only lets a suggestion run longer, and the editor shows it before use.
INFILL_HINTS = ("n_indent", "response_fields", "samplers", "t_max_predict_ms", "t_max_prompt_ms")
INFILL_FIELDS: NeutralValues = {
    **{name: values for name, values in GENERATION_FIELDS.items() if name not in INFILL_HINTS},
    "logprobs": (False,),
}

OLLAMA_FIELDS: NeutralValues = {
    "context": ([],),
    "options": {name: GENERATION_FIELDS[name] for name in ("mirostat", "repeat_last_n", "tfs_z", "typical_p")},
    "template": ("",),
}

EMBEDDING_FIELDS: NeutralValues = {
    "add_special_tokens": (True,),
    "embd_normalize": (2,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "instruction": ("",),
    "lora_path": (),
    "messages": (),
    "normalize": (True,),
    "prompt_name": (),
    "truncate_prompt_tokens": (),
    "truncation_direction": ("right", "Right"),
    "truncation_side": ("right",),
    "use_activation": (True,),
}


def reject_unsupported_fields(document: dict[str, Any], table: NeutralValues, prefix: str = "") -> None:
    for name in sorted(table.keys() & document.keys()):
        value, neutral = document[name], table[name]
        if value is None:
            continue
        if not isinstance(neutral, tuple):
            reject_unsupported_fields(value, neutral, f"{prefix}{name}.")  # its Struct has validated it as an object
        elif value not in neutral:
            raise build_unsupported_error(prefix + name)
