"""The sampler's compiled code. Tokens are ordered by descending logit, then by ascending id, without a full sort."""

from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

from ..backend.numba_jit import JitFunction, jit

FloatArray = NDArray[np.float32]
Int32Array = NDArray[np.int32]
Histogram = NDArray[np.int64]  # for each bucket: the token count, then the sum of weights

REPEAT_WINDOW = 64
COLUMN_COUNT = 1024
MIN_LOGIT = np.finfo(np.float32).min
MAX_SORTED_TOP_K = 256  # above this, histogram selection is faster than insertion
MAX_BUCKET_COUNT = 4096
BLOCK_SIZE = 64  # elements that one vectorized comparison can skip
# Weights are summed in fixed point, so a sum is exact and does not depend on the order of its terms.
MAX_WEIGHT = np.float32(2**40)  # that of the highest logit
MAX_EXPONENT = np.float32(28)  # MAX_WEIGHT * exp(-MAX_EXPONENT) is below 1, and truncates to 0

# Rows of the workspace, each as long as the vocabulary. OFFSETS and SEEN are all zero between calls.
ADJUSTED, WEIGHTS, BUCKETS, OFFSETS, SEEN = range(5)
WORKSPACE_ROW_COUNT = 5

# One record for each sequence. A `*_start` is an index into the call's `data`.
REQUEST = np.dtype(
    [(name, "f8") for name in ("temperature", "top_p", "min_p", "repeat_penalty", "frequency_penalty", "first_penalty")]
    + [(name, "i8") for name in ("top_k", "seed", "bias_count", "banned_count", "end_count")]
    + [(name, "i8") for name in ("row", "position", "min_tokens", "draft_count", "history_count", "bitmask_count")]
    + [(name, "i8") for name in ("bias_start", "banned_start", "history_start")]
)


def jit_internal(function: JitFunction) -> JitFunction:
    """Like `jit`, for a function that only compiled code calls. Without a Python wrapper it compiles faster."""
    return cast(JitFunction, numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function))


@jit_internal
def _find_threshold(values: FloatArray, count: int) -> np.float32:
    """Bisect for a level that at least `count` of `values` reach, and few more. Returns -inf if there is none."""
    level = np.float32(-np.inf)
    for index in range(len(values)):
        level = max(level, values[index])
    threshold, step = np.float32(-np.inf), np.float32(256)
    for _ in range(28):
        count_at_level = np.int32(0)
        for index in range(len(values)):
            count_at_level = np.int32(count_at_level + np.int32(values[index] >= level))
        if count_at_level >= count:
            threshold = level
        if count_at_level == count:
            break
        level, step = level + step if count_at_level > count else level - step, step / np.float32(2)
    return threshold


@jit
def select_top_k(logits: FloatArray, count: int) -> Int32Array:
    """Return the ids of the first `count` tokens, in order, leaving out logits of -inf or NaN. For a small `count`.

    With the row seen as a table, the column maxima cost one vector pass and rule out all but a few columns.
    """
    maxima = np.empty(COLUMN_COUNT, np.float32)
    for column in range(COLUMN_COUNT):
        maxima[column] = -np.inf
    for start in range(0, len(logits), COLUMN_COUNT):
        part = logits[start : start + COLUMN_COUNT]
        for column in range(len(part)):
            # max skips NaN. Adding 0 stops LLVM from emitting a masked store, which is 5 times slower on AMD Zen.
            maxima[column] = max(maxima[column], part[column]) + np.float32(0)
    threshold = max(_find_threshold(maxima, count), MIN_LOGIT)
    ids, values, length = np.empty(count + 1, np.int32), np.empty(count + 1, np.float32), 0
    for column in range(COLUMN_COUNT):
        if maxima[column] >= threshold:
            for token in range(column, len(logits), COLUMN_COUNT):
                value, index = logits[token], length
                if value >= threshold:
                    while index and (
                        value > values[index - 1] or (value == values[index - 1] and token < ids[index - 1])
                    ):
                        ids[index], values[index] = ids[index - 1], values[index - 1]
                        index -= 1
                    ids[index], values[index], length = token, value, min(length + 1, count)
    return ids[:length]


@jit_internal
def _find_range(values: FloatArray) -> tuple[np.float32, np.float32]:
    """Return the minimum and maximum of the values above -inf, or (inf, -inf) if there is none."""
    # LLVM vectorizes these reductions for integers only, so they run on keys that are ordered as the floats are.
    infinity = np.int32(0x7F800000)
    low, high = infinity, np.int32(~infinity)
    for index in range(len(values)):
        bits = np.float32(values[index]).view(np.int32)
        key, valid = np.int32(bits ^ 0x7FFFFFFF) if bits < 0 else bits, values[index] > np.float32(-np.inf)
        low, high = min(low, key if valid else infinity), max(high, key if valid else np.int32(~infinity))
    low_bits, high_bits = low ^ (low >> 31) & 0x7FFFFFFF, high ^ (high >> 31) & 0x7FFFFFFF
    return np.int32(low_bits).view(np.float32), np.int32(high_bits).view(np.float32)


@jit_internal
def _compute_weights(values: FloatArray, top: np.float32, temperature: np.float32, weights: FloatArray) -> None:
    """Set `weights` to MAX_WEIGHT * exp((values - top) / temperature), with a polynomial that LLVM can vectorize."""
    for index in range(len(values)):
        exponent = (values[index] - top) / temperature
        exponent = exponent if exponent > -MAX_EXPONENT else -MAX_EXPONENT  # NaN too
        # Adding 1.5 * 2**23 rounds to an integer, which is then in the low bits of the sum.
        shifted = exponent * np.float32(1.442695041) + np.float32(12582912)
        power = shifted - np.float32(12582912)
        remainder = exponent - power * np.float32(0.693359375) + power * np.float32(2.12194440e-4)  # ln 2, in two terms
        square = remainder * remainder
        high = np.float32(1 / 24) + remainder * np.float32(0.00836915) + square * np.float32(0.00139312)
        series = np.float32(1) + (
            remainder + square * (np.float32(0.5) + remainder * np.float32(0.16666505) + square * high)
        )
        bits = np.float32(series * MAX_WEIGHT).view(np.int32) + (np.float32(shifted).view(np.int32) << 23)
        weights[index] = np.int32(bits).view(np.float32)


@jit_internal
def _sum_weights(weights: FloatArray, min_weight: np.float32) -> int:
    """Return the fixed-point sum of the `weights` that reach `min_weight`."""
    total = 0
    for start in range(0, len(weights), COLUMN_COUNT):
        # Two halves of 20 bits each, because AVX2 converts floats only to 32-bit integers.
        part, high_sum, low_sum = weights[start : start + COLUMN_COUNT], np.int32(0), np.int32(0)
        for index in range(len(part)):
            weight = part[index] if part[index] >= min_weight else np.float32(0)
            high = np.int32(weight * np.float32(2**-20))
            low = np.int32(weight - np.float32(high) * np.float32(2**20))
            high_sum, low_sum = np.int32(high_sum + high), np.int32(low_sum + low)
        total += (int(high_sum) << 20) + int(low_sum)
    return total


@jit_internal
def _build_histogram(
    values: FloatArray, weights: FloatArray, high: np.float32, span: np.float32, buckets: Int32Array
) -> Histogram:
    """Divide `high` down to `high - span` into equal buckets, and set `buckets`. The last bucket takes the rest."""
    last = min(len(values), MAX_BUCKET_COUNT) + 1
    for index in range(len(values)):
        distance = high - values[index]
        buckets[index] = np.int32(distance / span * np.float32(last - 1) if distance <= span else np.float32(last))
    histogram = np.empty(2 * last + 2, np.int64)
    for index in range(len(histogram)):
        histogram[index] = 0
    for index in range(len(values)):
        entry = np.uint32(2 * buckets[index])
        histogram[entry] += 1
        histogram[np.uint32(entry + 1)] += np.int64(weights[index])
    return histogram


@jit_internal
def _gather_bucket(values: FloatArray, buckets: Int32Array, bucket: np.int32, count: int) -> FloatArray:
    """Return the `count` values that are in `bucket`."""
    gathered, length = np.empty(count + 1, np.float32), np.uint32(0)
    for start in range(0, len(values), BLOCK_SIZE):
        part, source, matches = buckets[start : start + BLOCK_SIZE], values[start : start + BLOCK_SIZE], np.int32(0)
        for index in range(len(part)):
            matches = np.int32(matches + np.int32(part[index] == bucket))
        if matches == len(part):
            target = gathered[length:]
            for index in range(len(part)):
                target[index] = source[index]
            length = np.uint32(length + matches)
        elif matches:
            for index in range(len(part)):
                gathered[length] = source[index]
                length = np.uint32(length + (part[index] == bucket))
    return gathered[:count]


@jit_internal
def _select_prefix(
    values: FloatArray,
    buckets: Int32Array,
    histogram: Histogram,
    top: np.float32,
    temperature: np.float32,
    limits: tuple[int, int],
) -> tuple[np.float32, int, int]:
    """Find the shortest prefix of the token order that reaches either of `limits`: a token count, or a weight.

    Returns the prefix's last logit, how many of its tokens have that logit, and its weight.
    """
    count_left, weight_left = limits
    while True:
        entry = 0
        while histogram[entry] < count_left and histogram[entry + 1] < weight_left:
            count_left, weight_left = count_left - histogram[entry], weight_left - histogram[entry + 1]
            entry += 2
        values = _gather_bucket(values, buckets, np.int32(entry // 2), histogram[entry])
        low, high = _find_range(values)
        if low == high:
            weight = histogram[entry + 1] // histogram[entry]
            tie_count = min(count_left, (weight_left - 1) // weight + 1) if weight else count_left
            return high, tie_count, limits[1] - weight_left + tie_count * weight
        weights, buckets = np.empty(len(values), np.float32), np.empty(len(values), np.int32)
        _compute_weights(values, top, temperature, weights)
        histogram = _build_histogram(values, weights, high, high - low, buckets)


@jit_internal
def _sample_unsorted(
    logits: FloatArray,
    temperature: np.float32,
    top_k: int,
    top_p: float,
    min_p: float,
    uniform: float,
    workspace: FloatArray,
) -> int:
    """Sample with a `top_k` that is 0 or large. Each filter keeps a prefix of the token order, known by its weight."""
    low, top = _find_range(logits)
    if not abs(top) < np.inf:
        return -1
    weights, min_weight = workspace[WEIGHTS], np.float32(min_p * MAX_WEIGHT)
    _compute_weights(logits, top, temperature, weights)
    kept = _sum_weights(weights, min_weight)
    if not kept:  # a model file's default min_p is above 1, or its temperature is NaN
        return -1
    if not top_k and top_p >= 1:  # nothing depends on the order, so ids are taken in ascending order
        target = min(kept - 1, int(uniform * kept))
        for start in range(0, len(logits), COLUMN_COUNT):
            weight = _sum_weights(weights[start : start + COLUMN_COUNT], min_weight)
            if target < weight:
                break
            target -= weight
        for token in range(start, len(logits)):
            target -= int(weights[token]) if weights[token] >= min_weight else 0
            if target < 0:
                return token
    buckets = workspace[BUCKETS].view(np.int32)
    span = max(min(top - low, MAX_EXPONENT * temperature), np.float32(1e-30))
    histogram = _build_histogram(logits, weights, top, span, buckets)
    total = _sum_weights(weights, np.float32(0)) if min_p else kept
    if 0 < top_k < len(logits) - histogram[-2]:  # the last bucket has no weight
        total = _select_prefix(logits, buckets, histogram, top, temperature, (top_k, total))[2]
    if top_p < 1:
        limits = len(logits), max(1, min(total, int(np.ceil(top_p * total))))
        total = _select_prefix(logits, buckets, histogram, top, temperature, limits)[2]
    kept = min(kept, total)
    limits = len(logits), min(kept, int(uniform * kept) + 1)
    value, tie_count, _ = _select_prefix(logits, buckets, histogram, top, temperature, limits)
    for start in range(0, len(logits), BLOCK_SIZE):
        part, matches = logits[start : start + BLOCK_SIZE], np.int32(0)
        for index in range(len(part)):
            matches = np.int32(matches + np.int32(part[index] == value))
        if matches < tie_count:
            tie_count -= int(matches)
            continue
        for index in range(len(part)):
            tie_count -= part[index] == value
            if not tie_count:
                return start + index
    return -1


@jit
def generate_uniform(seed: int, position: int) -> float:
    """Return SplitMix64's output at `position`, in [0, 1). With no state, drafts and restarts cannot shift it."""
    x = np.uint64(seed) + np.uint64(position + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((x ^ (x >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


@jit
def sample_token(
    logits: FloatArray,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    uniform: float,
    workspace: FloatArray,
) -> int:
    """Apply temperature, top-k, top-p and min-p, and return the token at quantile `uniform`, or -1 for none."""
    if not 0 < top_k <= MAX_SORTED_TOP_K:
        token = _sample_unsorted(logits, np.float32(temperature), top_k, top_p, min_p, uniform, workspace)
        if token >= 0:
            return token
        top_k = 1  # there is no distribution, as when the highest logit is not finite
    ids = select_top_k(logits, top_k)
    if len(ids) == 0 or top_k == 1 or logits[ids[0]] == np.inf:
        return int(ids[0]) if len(ids) else -1
    weights, total = workspace[WEIGHTS], 0.0
    for index in range(len(ids)):
        weights[index] = np.exp((logits[ids[index]] - logits[ids[0]]) / np.float32(temperature))
        total += weights[index]
    kept, end = 0.0, 0
    while end < len(ids) and (kept == 0 or kept < top_p * total) and weights[end] >= min_p and weights[end] > 0:
        kept += weights[end]
        end += 1
    target = uniform * kept
    for index in range(end):
        target -= weights[index]
        if target < 0:
            return int(ids[index])
    return int(ids[max(0, end - 1)])


@jit_internal
def apply_token_bitmask(logits: FloatArray, bitmask: Int32Array) -> None:
    """Add -inf to the logit of each token whose bit in `bitmask` is 0."""
    for index in range(len(bitmask)):
        word = bitmask[index]
        if word != -1:
            part = logits[32 * index : 32 * index + 32]
            for bit in range(len(part)):
                part[bit] += np.float32(0) if word >> bit & 1 else np.float32(-np.inf)


@jit_internal
def _adjust_logits(
    logits: FloatArray, request: Any, draft_index: int, data: Int32Array, workspace: FloatArray
) -> FloatArray:
    """Return `logits` with the bias, penalties and masks of the row that follows `draft_index` draft tokens."""
    position = request.position + draft_index
    banned_count = request.banned_count + (request.end_count if position < request.min_tokens else 0)
    if not (banned_count or request.bias_count or request.history_count or request.bitmask_count):
        return logits
    adjusted, offsets, seen = workspace[ADJUSTED], workspace[OFFSETS], workspace[SEEN]
    for token in range(len(logits)):
        adjusted[token] = logits[token]
    draft_start = request.history_start + request.history_count
    history = data[request.history_start : draft_start + draft_index]
    if request.repeat_penalty != 1:
        penalty = np.float32(request.repeat_penalty)
        for index in range(max(0, len(history) - REPEAT_WINDOW), len(history)):
            value = logits[history[index]]
            adjusted[history[index]] = value / penalty if value > 0 else value * penalty
    output = history[len(history) - (position if request.frequency_penalty or request.first_penalty else 0) :]
    for index in range(len(output)):
        seen[output[index]] = 1
    for index in range(request.bias_start, request.bias_start + request.bias_count):
        target = offsets if seen[data[index]] else adjusted  # a token's bias and penalties are added as one term
        target[data[index]] += np.int32(data[index + request.bias_count]).view(np.float32)
    for index in range(len(output)):
        token = output[index]
        offsets[token] -= np.float32(request.first_penalty if seen[token] else request.frequency_penalty)
        seen[token] = 0
    for index in range(len(output)):
        adjusted[output[index]] += offsets[output[index]]
        offsets[output[index]] = 0
    for index in range(request.banned_start, request.banned_start + banned_count):
        adjusted[data[index]] = -np.inf
    bitmask_start = draft_start + request.draft_count
    apply_token_bitmask(adjusted, data[bitmask_start : bitmask_start + request.bitmask_count])
    return adjusted  # type: ignore[no-any-return]


@jit
def sample_batch(
    logits: FloatArray, requests: Any, data: Int32Array, workspace: FloatArray, tokens: Int32Array
) -> None:
    """Set `tokens[row]` for each request's rows, up to the first row that rejects its draft token.

    Each draft row is conditioned on the draft tokens before it, which are the sampled ones if the row is reached.
    """
    for index in range(len(requests)):
        request = requests[index]
        draft_start = request.history_start + request.history_count
        for draft_index in range(request.draft_count + 1):
            row = request.row + draft_index
            adjusted = _adjust_logits(logits[row], request, draft_index, data, workspace)
            uniform = generate_uniform(request.seed, request.position + draft_index)
            tokens[row] = sample_token(
                adjusted, request.temperature, request.top_k, request.top_p, request.min_p, uniform, workspace
            )
            if draft_index < request.draft_count and tokens[row] != data[draft_start + draft_index]:
                break


@jit
def compute_log_sum_exp(logits: FloatArray, top: np.float32, workspace: FloatArray) -> float:
    """Return the logarithm of the softmax's denominator. `top` is the highest of `logits`."""
    _compute_weights(logits, top, np.float32(1), workspace[WEIGHTS])
    return float(top + np.log(_sum_weights(workspace[WEIGHTS], np.float32(0)) / MAX_WEIGHT))
