"""The messages between the API server and the engine. Importing this loads no native code."""

from array import array
from typing import Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from .model_files import ModelFiles


class EngineMessage(Struct, tag=True, array_like=True):
    pass


class EngineConfig(EngineMessage):
    """The API server's first message. The engine responds with EngineInfo or StartupFailure."""

    model_shards: list[str] = []  # the files of a GGUF model, in order
    embedding_model_shards: list[str] = []
    thread_count: int | None = None  # None: the physical cores that this process may use
    max_sequences: int = 32
    kv_cache_tokens: int | None = None  # None: sized from the model and free memory
    kernels: Literal["auto", "stock"] = "auto"
    gpu_layers: int | None = None  # None: all, where the build can offload
    low_memory: bool = False
    max_canvas_length: int = 1024  # of a diffusion model
    projector_path: str | None = None  # the GGUF file that holds the vision or audio encoder
    engines_per_host: int = 1  # how many may share this machine's memory
    max_embedding_tokens: int | None = None  # None: the embedding model's trained length

    def with_model_files(self, model: ModelFiles, embedding_model: ModelFiles | None) -> Self:
        """Return a copy with the paths of these models, which differ between the machines of a cluster."""
        embedding_shards = embedding_model.shards if embedding_model else []
        return replace(
            self,
            model_shards=model.shards,
            projector_path=model.projector_path,
            embedding_model_shards=embedding_shards,
            max_embedding_tokens=(embedding_model or model).max_embedding_tokens,
        )


def pack_logit_bias(logit_bias: dict[int, float]) -> bytes:
    """Return the int32 token ids, then their float32 values. Sending and decoding this costs a copy for each choice."""
    return array("i", logit_bias).tobytes() + array("f", logit_bias.values()).tobytes()


class SamplingParams(Struct, array_like=True, frozen=True):
    """A position's random number depends only on `seed` and the position, so a request can resume at any token."""

    seed: int = 0  # 0 to 2**64 - 1
    temperature: float = 0.0
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0  # over the last 64 tokens of prompt and output
    presence_penalty: float = 0.0  # these two over the whole output
    frequency_penalty: float = 0.0
    logit_bias: bytes = b""  # from pack_logit_bias
    ignore_eos: bool = False
    min_tokens: int = 0  # end tokens are masked until the output has this many tokens

    @property
    def signed_seed(self) -> int:
        """`seed` mapped to the int64 range, which the compiled sampler takes."""
        return self.seed % 2**64 - 2**63


class DenoisingParams(Struct, array_like=True, frozen=True):
    """A diffusion model's sampling parameters. They replace the temperature and penalties of SamplingParams."""

    max_steps: int = 48
    block_length: int = 0  # 0: the whole canvas
    t_max: float = 0.8
    t_min: float = 0.4
    entropy_bound: float = 0.1
    confidence_threshold: float = 0.005


MAX_DENOISING_STEPS, MAX_TEMPERATURE, MAX_ENTROPY_NATS = 120, 5, 100  # the ranges of its flags and request fields
MASKED_TOKEN = -1


class CanvasState(Struct, array_like=True):
    step: int  # the number of completed denoising steps
    tokens: list[int]  # MASKED_TOKEN where still masked
    end_index: int  # of the first end token, or the canvas length if there is none


Modality = Literal["image", "audio"]
# A media item's placeholder in a prompt: runs of text tokens, and the token count of each media chunk.
PlaceholderLayout = list[list[int] | int]
PlaceholderSpans = list[tuple[int, int]]  # each media chunk's offset in the prompt, and its token count


class DecodedMedia(EngineMessage):
    """An image as rows of RGB bytes, or audio as one row of float32 samples at the model's sample rate."""

    modality: Modality
    width: int
    height: int
    low_detail: bool  # the request has detail="low"
    data: bytes
    digest: bytes  # a hash of the other fields


class PromptMedia(Struct, array_like=True):
    media: DecodedMedia
    spans: PlaceholderSpans


class EngineGenerateRequest(EngineMessage):
    id: int
    prompt_tokens: list[int]
    max_tokens: int  # includes `output_tokens`; the context length also limits the output
    sampling_params: SamplingParams = SamplingParams()
    output_tokens: list[int] = []  # tokens already sent, when resuming after a restart
    top_logprob_count: int | None = None  # the length of each token's top_logprobs; None disables logprobs
    prompt_logprobs: bool = False  # also return logprobs for prompt_tokens[1:]; needs `top_logprob_count`
    grammar: str | None = None  # as llguidance.LLMatcher takes it, already validated
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    denoising_params: DenoisingParams | None = None  # for a diffusion model, whose canvas is `max_tokens` long
    canvas: CanvasState | None = None  # the last one reported, when resuming after a restart
    media: list[PromptMedia] = []  # in prompt order; their embeddings replace the tokens in their spans
    group_id: int = 0  # shared by the engine requests of one HTTP request; groups get equal shares
    message_boundaries: list[int] = []  # prompt offsets between messages, at which prefix cache reuse may end
    is_short: bool = False  # its request ends within a few steps, so it may preempt others
    grammar_param: str = "json_schema"  # the request field that `grammar` came from, for errors


class EngineLayoutRequest(EngineMessage):
    """Requests the PlaceholderLayout of a media item of this modality and size."""

    id: int
    modality: Modality
    width: int
    height: int
    low_detail: bool


class EngineEmbedRequest(EngineMessage):
    id: int
    prompt_tokens: list[int]
    group_id: int = 0  # as in EngineGenerateRequest


class CancelRequest(EngineMessage):
    """Cancels request `id`. No final output follows, but outputs that were already sent may still arrive."""

    id: int


class EngineInfo(EngineMessage):
    context_length: int  # max tokens of prompt and output together; 0 if the model only embeds
    kv_cache_tokens: int
    kernels: str  # such as "avx512-vnni", or "stock"
    kernels_note: str  # what the custom kernels cover, or why ggml's kernels run
    thread_count: int
    gpu_layers: int
    max_embedding_tokens: int  # max tokens of one input; 0 if no model embeds
    embedding_dimensions: int
    is_diffusion: bool = False
    modalities: list[str] = field(default_factory=lambda: ["text"])  # and any of "image", "video" and "audio"
    audio_sample_rate: int = 0
    batch_invariant: bool = False  # a sequence's logits do not depend on the rest of the batch


class StartupFailure(EngineMessage):
    reason: str


class TokenLogprob(Struct, array_like=True):
    """A token's log-probability before temperature, bias and penalties. It is always finite."""

    value: float
    top_logprobs: list[tuple[int, float]]


class EngineOutput(Struct, array_like=True):
    """One request's output since the previous StepOutputs. An output with a `finish_reason` is its last."""

    id: int
    new_tokens: list[int] = []  # an end-of-text token is left out
    logprobs: list[TokenLogprob] = []  # one for each of `new_tokens`, if requested
    # The next logprobs of prompt_tokens[1:]. The last arrives no later than the first new token.
    prompt_logprobs: list[TokenLogprob] = []
    prefilled_token_count: int = 0  # includes cached tokens
    cached_token_count: int = 0
    embedding: bytes = b""  # float32, with an L2 norm of 1
    finish_reason: Literal["stop", "length", "error"] | None = None
    error: str = ""  # a message for the client
    canvas: CanvasState | None = None  # a diffusion request has one output for each step
    layout: PlaceholderLayout = []
    # If logprobs are requested: the end token that stopped the request, which is not in `new_tokens`.
    end_token: tuple[int, TokenLogprob] | None = None
    queue_seconds: float = 0.0  # from the request's arrival in the engine to the first step that computed it
    error_code: str | None = None  # set when the engine is unavailable, which is a 503
    error_param: str | None = None  # set when this request field caused the error, which is a 400


class EngineStats(Struct, array_like=True):
    kv_used: int = 0  # KV cells of running requests
    kv_cached: int = 0  # KV cells that only the prefix cache holds
    draft_token_count: int = 0  # these two count from the engine's start
    accepted_draft_count: int = 0


class StepOutputs(EngineMessage):
    """Sent after every slow step, so a long gap between two while requests are running means that the engine hangs."""

    outputs: list[EngineOutput]
    stats: EngineStats


EngineRequest = EngineGenerateRequest | EngineEmbedRequest | EngineLayoutRequest
ToEngineMessage = EngineConfig | EngineRequest | CancelRequest
FromEngineMessage = EngineInfo | StartupFailure | StepOutputs
