import numpy as np
import pytest

from server.engine import sampling_ops
from server.engine.sampler import MIN_LOGPROB, Sampler, SampleRequest, compute_logprob, sample_rows, unpack_logit_bias
from server.ipc.engine_messages import SamplingParams
from tests.engine.driver import build_sampling


def compute_reference_distribution(logits, params, prompt=(), output=(), allowed=None):
    """Return each token's probability, and the order of the tokens in the cumulative distribution."""
    x = logits.astype(np.float64)
    for token in set([*prompt, *output][-64:]):
        x[token] *= 1 / params.repeat_penalty if x[token] > 0 else params.repeat_penalty
    counts = np.bincount(np.array(output, int), minlength=len(x))
    x -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    for token, bias in zip(*unpack_logit_bias(params.logit_bias), strict=True):
        x[token] += bias
    if allowed is not None:
        x[~allowed] = -np.inf
    order = np.argsort(-x, kind="stable")
    p = np.exp((x - x.max()) / (params.temperature or 1))
    p[order[(params.top_k or len(x)) if params.temperature else 1 :]] = 0
    if params.top_p < 1:
        before = np.cumsum(p[order]) - p[order]
        p[order[1:][before[1:] >= params.top_p * p.sum()]] = 0
    p[p < params.min_p] = 0
    return p / p.sum(), order if params.top_k or params.top_p < 1 else np.arange(len(x))


def pack_bitmask(allowed):
    return np.packbits(np.pad(allowed, (0, 32 - len(allowed) % 32)), bitorder="little").tobytes()


def sample(logits, allowed=b"", banned=(), **params):
    return Sampler(build_sampling(**params), frozenset(banned), 0).sample(np.array(logits, np.float32), [], allowed)


@pytest.mark.parametrize("size", [1, 33, 1024, 2500, 20000])
def test_every_combination_of_params_matches_the_numpy_reference(size):
    random = np.random.default_rng(size)

    def choose_one(*values):
        return values[random.integers(len(values))]

    for seed in range(60):
        logits = (random.standard_normal(size) * choose_one(0.3, 4)).astype(np.float32)
        common = np.argsort(-logits)[:30]
        params = build_sampling(
            seed=seed,
            temperature=choose_one(0.0, 0.2, 1.0, 5.0),
            top_k=choose_one(0, 0, 1, 40, 256, 257, 1025, 2**31 - 1),
            top_p=choose_one(1.0, 1.0, 0.95, 0.4, 0.0),
            min_p=choose_one(0.0, 0.0, 0.1, 1.0),
            repeat_penalty=choose_one(1.0, 1.3, 0.5),
            presence_penalty=choose_one(0.0, 1.5),
            frequency_penalty=choose_one(0.0, 0.7, -0.2),
            logit_bias=choose_one({}, {int(common[0]): -100.0, size - 1: 6.0}),
        )
        prompt, output = random.choice(common, 62).tolist(), []
        sampler, original = Sampler(params, frozenset(), len(prompt)), logits.copy()
        for position in range(4):
            allowed = choose_one(None, (random.random(size) < 0.3) | (np.arange(size) == 0))
            token = sampler.sample(logits, prompt + output, b"" if allowed is None else pack_bitmask(allowed))
            p, order = compute_reference_distribution(logits, params, prompt, output, allowed)
            high = np.cumsum(p[order])[order == token][0]
            uniform = sampling_ops.generate_uniform(seed - 2**63, position)
            assert p[token] > 0 and high - p[token] - 2e-4 <= uniform <= high + 2e-4, params
            output.append(token)
        assert (logits == original).all()


@pytest.mark.parametrize("across", ["seeds", "positions"])
@pytest.mark.parametrize("filters", [{}, {"top_k": 6, "top_p": 0.9}, {"min_p": 0.2}])
def test_samples_follow_the_distribution_and_are_independent(across, filters):
    logits, count = np.linspace(-1, 1.5, 10, dtype=np.float32), 4000
    if across == "seeds":
        tokens = [sample(logits, seed=seed, temperature=0.8, **filters) for seed in range(count)]
    else:
        sampler, tokens = Sampler(SamplingParams(temperature=0.8, **filters), frozenset(), 0), []
        for _ in range(count):
            tokens.append(sampler.sample(logits, tokens))
    p, _ = compute_reference_distribution(logits, SamplingParams(temperature=0.8, **filters))
    expected = np.outer(p, p).ravel() * count / 2
    actual = np.bincount(10 * np.array(tokens[::2]) + tokens[1::2], minlength=100)
    assert not actual[expected == 0].any()
    degrees_of_freedom, possible = (expected > 0).sum() - 1, expected > 0
    assert ((actual - expected)[possible] ** 2 / expected[possible]).sum() < degrees_of_freedom + 5 * (
        2 * degrees_of_freedom
    ) ** 0.5


DISTRIBUTIONS = {
    "peaked": lambda normal: 6 * normal,
    "flat": lambda normal: 0.01 * normal,
    "many ties": lambda normal: np.round(normal),
    "all equal": lambda normal: 0 * normal,  # 0.0 and -0.0
    "adjacent floats and outliers": lambda normal: np.where(abs(normal) > 3.5, 20 + normal, 20 + 1e-5 * normal),
    "mostly masked": lambda normal: np.where(normal > 2, normal, -np.inf),
    "huge": lambda normal: 1e30 * np.round(normal),
}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(0, 0.9, 0), (1025, 0.5, 0), (100_000, 0.95, 0.01), (0, 1, 0.2)])
def test_selection_in_a_large_vocabulary_matches_a_full_sort(distribution, top_k, top_p, min_p):
    logits = DISTRIBUTIONS[distribution](np.random.default_rng(0).standard_normal(151_936)).astype(np.float32)
    params = {"temperature": 1.5, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    probabilities, order = compute_reference_distribution(logits, SamplingParams(**params))
    upper_bounds = np.empty(len(logits))
    upper_bounds[order] = np.cumsum(probabilities[order])
    for seed in range(20):
        token, uniform = sample(logits, seed=seed, **params), sampling_ops.generate_uniform(seed - 2**63, 0)
        assert probabilities[token] > 0
        assert upper_bounds[token] - probabilities[token] - 1e-6 <= uniform <= upper_bounds[token] + 1e-6


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"top_k": 40, "top_p": 0.95, "repeat_penalty": 1.1}, [3998, 14003, 11966, 1484, 18853, 13008, 6381, 3904]),
        (
            {"top_k": 40, "presence_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": {9: 12}},
            [9, 9, 17466, 9, 16190, 16968, 9, 9],
        ),
        ({}, [9774, 12965, 18853, 14180, 19522, 19815, 16733, 12158]),
        ({"top_p": 0.9}, [1358, 9883, 176, 4255, 19961, 16615, 6347, 11839]),
        ({"top_k": 1025, "min_p": 0.01}, [14713, 9774, 8299, 12972, 15673, 14996, 200, 2713]),
    ],
)
def test_a_seed_gives_the_same_tokens_in_every_release(params, expected):
    logits = 3 * np.random.default_rng(0).standard_normal(20_000, np.float32)
    sampler, tokens = Sampler(build_sampling(seed=7, temperature=0.9, **params), frozenset(), 1), [1]
    for _ in expected:
        tokens.append(sampler.sample(logits, tokens))
    assert tokens[1:] == expected


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_with_draft_rows_matches_sampling_one_row_at_a_time(seed):
    random = np.random.default_rng(seed)
    logits, requests, expected = random.standard_normal((30, 12), np.float32), [], []
    for index in range(6):
        params = build_sampling(
            seed=index,
            temperature=index % 2,
            repeat_penalty=random.choice([1, 3]),
            presence_penalty=random.choice([0, 1]),
            frequency_penalty=random.choice([0, 0.7]),
            logit_bias={0: 50, index % 3 + 1: 1},
        )
        tokens, output = random.integers(12, size=70).tolist(), []
        single, batched = (Sampler(params, frozenset([5]), 68, frozenset([0])) for _ in range(2))
        for row in logits[5 * index : 5 * index + 5]:
            output.append(single.sample(row, tokens + output, min_tokens=4))
        assert 0 not in output[:2] and output[2] == 0
        draft = [token + (offset == index) for offset, token in enumerate(output[:4])]  # wrong at offset `index`
        requests.append(SampleRequest(batched, 5 * index, tokens, [token % 12 for token in draft], min_tokens=4))
        expected += [token if offset <= index else -1 for offset, token in enumerate(output)]
    assert sample_rows(logits, requests) == expected


def test_a_sampler_created_in_the_middle_of_an_output_gives_the_same_tokens():
    logits = np.random.default_rng(0).standard_normal(50).astype(np.float32)
    params = SamplingParams(
        seed=2**64 - 1, temperature=1, presence_penalty=0.4, frequency_penalty=0.3, repeat_penalty=1.1
    )
    sampler, tokens = Sampler(params, frozenset(), 2), [3, 4]
    for _ in range(100):
        token = sampler.sample(logits, tokens)
        assert Sampler(params, frozenset(), 2).sample(logits, tokens) == token
        tokens.append(token)


def test_ties_go_to_the_lowest_id():
    logits = np.zeros(5000)
    logits[[4096, 1500, 3000]] = 1
    assert sample(logits) == 1500
    assert {sample(logits, seed=seed, temperature=1, top_k=2) for seed in range(30)} == {1500, 3000}


@pytest.mark.parametrize("scale", [0, 1e-7, 1, 300, 1e30])
def test_the_top_k_tokens_are_selected_at_any_scale_of_logits(scale):
    logits = (scale * np.random.default_rng(0).standard_normal(5000)).astype(np.float32)
    for count in (1, 2, 40, 256):
        assert sampling_ops.select_top_k(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()


def test_no_logit_bias_restores_a_banned_or_masked_token():
    assert sample([0, 9, 1], banned=[1], logit_bias={1: 100}) == 2
    assert sample([0, 9, 1], pack_bitmask(np.array([True, False, False])), logit_bias={0: -100, 1: 100}) == 0


@pytest.mark.parametrize(
    "params",
    [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.9}, {"temperature": 1e-4, "top_k": 9, "top_p": 0.5}],
)
def test_logits_that_are_not_finite(params):
    assert sample([np.nan, -np.inf, -3e38], **params) == 2
    assert sample([np.nan, -np.inf], **params) == -1
    assert sample([1, 2], pack_bitmask(np.zeros(2, bool)), **params) == -1
    assert sample([0, np.inf, 5], **params) == 1


@pytest.mark.parametrize("top_k", [0, 2, 1000])
@pytest.mark.parametrize("params", [{"temperature": 1, "min_p": 2}, {"temperature": np.nan}])
def test_parameters_that_leave_no_distribution_are_greedy(params, top_k):
    assert sample([1, 3, 2], top_k=top_k, top_p=0.9, **params) == 1


def test_log_probabilities_are_the_log_softmax():
    logits = 30 + 5 * np.random.default_rng(0).standard_normal(3000).astype(np.float32)
    expected = logits - np.logaddexp.reduce(logits.astype(np.float64))
    actual = compute_logprob(logits, 7, 5)
    assert actual.value == pytest.approx(expected[7], abs=1e-4)
    assert actual.top_logprobs == [
        (token, pytest.approx(expected[token], abs=1e-4)) for token in np.argsort(-logits)[:5]
    ]
    assert compute_logprob(logits, 7, 0).top_logprobs == []


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("logits", [[-np.inf, 0], [-np.inf, -np.inf], [np.nan, np.nan], [np.nan, 0], [0, np.inf]])
def test_log_probabilities_are_always_finite(logits):
    actual = compute_logprob(np.array(logits, np.float32), 0, 2)
    assert actual.value == MIN_LOGPROB and np.isfinite([value for _, value in actual.top_logprobs]).all()
