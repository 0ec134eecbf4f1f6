"""The canvas of one diffusion request, and the entropy-bound sampler that unmasks a few tokens in each step."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from ...ipc.engine_messages import MASKED_TOKEN, CanvasState, DenoisingParams, EngineGenerateRequest, EngineOutput
from ..sampler import MIN_TEMPERATURE, FloatArray, get_workspace, unpack_logit_bias
from ..sampling_ops import generate_uniform, sample_token

MIN_ENTROPY_TEMPERATURE = 0.4  # at a lower temperature, every position would have an entropy near 0
ENTROPY_CHUNK_SIZE = 1 << 17  # logits processed at a time, so that numpy's temporaries stay in the CPU cache


def compute_entropies(logits: FloatArray, temperature: float) -> FloatArray:
    """Return the entropy of each row of `logits` at `temperature`, in nats."""
    entropies, row_count = np.empty(len(logits), np.float32), max(1, ENTROPY_CHUNK_SIZE // logits.shape[1])
    for start in range(0, len(logits), row_count):
        rows = logits[start : start + row_count]
        scaled = rows - rows.max(1, keepdims=True)
        scaled *= np.float32(1 / temperature)
        weights = np.exp(np.maximum(scaled, -60, out=scaled))  # a banned token's -inf would give NaN
        totals = weights.sum(1)
        entropies[start : start + row_count] = np.log(totals) - np.einsum("ij,ij->i", weights, scaled) / totals
    return entropies


def select_rows_to_unmask(
    entropies: FloatArray, block_indices: NDArray[np.intp], min_count: int, params: DenoisingParams
) -> NDArray[np.intp]:
    """Return at least `min_count` rows within the entropy bound, ordered by block and then by ascending entropy."""
    order = np.lexsort((entropies, block_indices))
    if entropies.mean() < params.confidence_threshold:
        return order
    count_within_bound = np.searchsorted(entropies[order].cumsum(), params.entropy_bound, "right")
    return order[: max(min_count, int(count_within_bound))]


class DiffusionState:
    """One diffusion request. Each output carries `tokens` and `step_count`, from which it resumes after a crash."""

    def __init__(
        self,
        request: EngineGenerateRequest,
        params: DenoisingParams,
        max_canvas_length: int,
        mask_token: int,
        end_tokens: frozenset[int],
        suppressed_tokens: frozenset[int],
    ) -> None:
        self.request, self._params = request, params
        self._mask_token, self._end_tokens = mask_token, end_tokens
        canvas, sampling = request.canvas, request.sampling_params
        self.step_count = canvas.step if canvas else 0
        self.tokens = canvas.tokens if canvas else [MASKED_TOKEN] * min(request.max_tokens, max_canvas_length)
        self._sent_length = len(request.output_tokens)
        self._banned_tokens = [mask_token, *suppressed_tokens]
        self._min_tokens = len(self.tokens) if sampling.ignore_eos else sampling.min_tokens
        self._block_length = params.block_length or len(self.tokens)
        self._update_candidates()

    def build_model_input(self) -> list[int]:
        canvas = [self._mask_token if token == MASKED_TOKEN else token for token in self.tokens]
        return self.request.prompt_tokens + canvas

    def unmask_tokens(self, logits: FloatArray) -> EngineOutput:
        """Run one denoising step. `logits` has a row for each of `candidates`, and is overwritten."""
        params, sampling = self._params, self.request.sampling_params
        temperature = params.t_max + (params.t_min - params.t_max) * self.step_count / max(1, params.max_steps - 1)
        top_k = sampling.top_k if temperature >= MIN_TEMPERATURE else 1
        bias_ids, bias_values = unpack_logit_bias(sampling.logit_bias)
        logits[:, bias_ids] += bias_values
        logits[:, self._banned_tokens] = -np.inf
        logits[: bisect_left(self.candidates, self._min_tokens), list(self._end_tokens)] = -np.inf
        entropies = compute_entropies(logits, max(temperature, MIN_ENTROPY_TEMPERATURE))
        if np.isnan(entropies).any():
            return EngineOutput(self.request.id, finish_reason="error", error="The model's output is not a number.")
        block_indices, workspace = np.array(self.candidates) // self._block_length, get_workspace(logits.shape[1])
        for row in select_rows_to_unmask(entropies, block_indices, self._min_unmask_count, params).tolist():
            index = self.candidates[row]
            uniform = generate_uniform(sampling.signed_seed, index)
            self.tokens[index] = sample_token(
                logits[row], temperature, top_k, sampling.top_p, sampling.min_p, uniform, workspace
            )
        self.step_count += 1
        self._update_candidates()
        return self.take_output()

    def take_output(self) -> EngineOutput:
        """Return the canvas, and the tokens before its first mask that no earlier call returned."""
        unmasked_length = self.candidates[0] if self.candidates else self._end_index
        output = EngineOutput(
            self.request.id,
            self.tokens[self._sent_length : unmasked_length],
            prefilled_token_count=len(self.request.prompt_tokens),
            canvas=CanvasState(self.step_count, self.tokens[:], self._end_index),
        )
        self._sent_length = unmasked_length
        if not self.candidates:
            output.finish_reason = "stop" if self._end_index < len(self.tokens) else "length"
        return output

    def _update_candidates(self) -> None:
        """Set `candidates` to the canvas indices that the next step may unmask. None follows an end token."""
        end_indices = (index for index, token in enumerate(self.tokens) if token in self._end_tokens)
        self._end_index = next(end_indices, len(self.tokens))
        masked = [index for index in range(self._end_index) if self.tokens[index] == MASKED_TOKEN]
        # An even share of the remaining masks, so that the last step neither leaves any nor unmasks too many at once.
        remaining_steps = max(1, self._params.max_steps - self.step_count)
        self._min_unmask_count = -(-len(masked) // remaining_steps)
        last_block = masked[self._min_unmask_count - 1] // self._block_length if masked else 0
        self.candidates = [index for index in masked if index // self._block_length <= last_block]
