"""The messages between the API server and the tokenizer workers. Importing this module loads no model library."""

from typing import Any, Literal

from msgspec import Struct

from .. import errors
from .engine_messages import DecodedMedia, Modality, PlaceholderLayout, PlaceholderSpans, PromptMedia
from .model_files import ModelFiles
from .output_format import OutputFormat as OutputFormat

MAX_SEQ_LEN = 1 << 24
MAX_MEDIA_BYTES = 20 << 20  # per file


class TokenizerMessage(Struct, tag=True, array_like=True):
    pass


class TokenizerConfig(TokenizerMessage):
    """The first message to a worker. The response is TokenizerReady or TokenizerErrorResponse."""

    model: ModelFiles
    embedding_model: ModelFiles | None = None  # None: `model` encodes embedding inputs too
    chat_template: str | None = None  # Jinja source that overrides the model's templates


class TokenizerInfoRequest(TokenizerMessage):
    """The response is TokenizerInfo."""


class TextGrammar(Struct, array_like=True):
    """An output constraint other than a JSON schema."""

    kind: Literal["gbnf", "regex", "choice"]
    sources: list[str]  # the choices, or else one grammar or pattern


class ChatPromptRequest(TokenizerMessage):
    """The response is TokenizedPrompt. Messages and tools have the OpenAI shapes; a null field counts as absent."""

    messages: list[Any]
    max_prompt_tokens: int | None = None  # a prompt of more tokens is rejected
    truncate_prompt_tokens: int | None = None  # drop the oldest turns until the prompt has at most this many tokens
    tools: list[Any] = []
    # "auto", "none", "required", {"function": {"name": ...}}, or {"mode": "auto" or "required", "names": [...]}, which
    # keeps all tools in the prompt and allows calls to the named ones only
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    json_schema: dict[str, Any] | None = None  # {"type": "object"} for any JSON object
    continue_final_message: bool = False  # continue the last message, which is an assistant message
    template_kwargs: dict[str, Any] = {}  # template variables, such as enable_thinking
    chat_template: str | None = None
    media_layouts: list[PlaceholderLayout] = []  # one for each content part of type "image" or "audio", in order
    text_grammar: TextGrammar | None = None  # an alternative to json_schema
    constraint_param: str = "json_schema"  # the request field that holds the constraint, for error messages
    is_schema_strict: bool = True  # if false, the parts of json_schema that cannot be enforced are relaxed


class RenderChatRequest(TokenizerMessage):
    """The response is a JsonBody with "prompt", the text that `chat` renders to."""

    chat: ChatPromptRequest


class DecodeMediaRequest(TokenizerMessage):
    """The response is DecodedMedia."""

    modality: Modality
    source: Any  # the bytes of a file, or a data: URL. msgspec has no union of the two.
    low_detail: bool = False
    sample_rate: int = 16000  # in Hz, as the model's audio encoder expects


class RawPromptRequest(TokenizerMessage):
    """The response is TokenizedPrompt. Control-token text in `prompt` is parsed as control tokens."""

    prompt: str | list[int]
    max_prompt_tokens: int | None = None
    truncate_prompt_tokens: int | None = None  # keep BOS and the end of the prompt
    json_schema: dict[str, Any] | None = None
    text_grammar: TextGrammar | None = None
    constraint_param: str = "json_schema"
    is_schema_strict: bool = True  # if false, the parts of json_schema that cannot be enforced are relaxed
    # Either of these makes a fill-in-the-middle prompt, in which `prompt` is the prefix and no text is a control token.
    suffix: str | None = None
    extra_context: list[tuple[str, str]] = []  # the name and text of other files


class EmbeddingInputsRequest(TokenizerMessage):
    """The response is TokenizedInputs."""

    inputs: list[str | list[int]]
    max_input_tokens: int
    truncate: bool = False  # keep the start of an input that is too long


class TokenizeTextRequest(TokenizerMessage):
    """The response is a JsonBody with "ids", "count" and, with return_pieces, "pieces"."""

    text: str | ChatPromptRequest
    add_special_tokens: bool = True  # ignored for a chat, whose template writes its own
    return_pieces: bool = False


class DetokenizeIdsRequest(TokenizerMessage):
    """The response is a JsonBody with "text"."""

    ids: list[int]
    skip_special_tokens: bool = False


class TransformBatchRequest(TokenizerMessage):
    """The response is TransformResult."""

    sample_type: str
    records: list[bytes]  # JSON, one object each
    first_record_index: int = 0  # the index of records[0] in the dataset
    max_seq_len: int = 2048
    text_keys: list[str] = []  # empty: the sample type's default keys
    label_key: str = "label"
    zero_placeholders: bool = False
    max_score_tokens: int | None = None  # the longest sequence that the model can score; None: do not score
    types_file: str = ""  # the --sample-types file
    media_directory: str | None = None  # the base of media paths in records; None: paths are rejected
    max_response_bytes: int | None = None  # limits the size of the TransformResult


class TokenizerReady(TokenizerMessage):
    pass


class TokenizerErrorResponse(TokenizerMessage):
    """The fields of a RequestError."""

    error_class: str  # the name of a subclass
    message: str
    param: str | None = None
    code: str | None = None

    def to_error(self) -> errors.RequestError:
        error: errors.RequestError = getattr(errors, self.error_class)(self.message, self.param, self.code)
        return error


class TokenizerInfo(TokenizerMessage):
    pieces: list[bytes]  # the bytes of each token in the vocabulary
    control_token_ids: frozenset[int]
    has_chat_template: bool
    reasoning_start_marker: str | None  # the marker that opens the template's reasoning, such as "<think>"
    # the model's own temperature, top_k, top_p, min_p and repeat_penalty, where it has them
    sampling_defaults: dict[str, float]
    adds_prefix_space: bool = False  # this and the next field are copied from Tokenizer
    decodes_by_concatenation: bool = True


class TokenizedPrompt(TokenizerMessage):
    tokens: list[int]
    truncated_tokens: int = 0
    truncated_messages: int = 0
    grammar: str | None = None  # an llguidance grammar for the engine
    output_format: OutputFormat | None = None  # None: the whole completion is content
    # for each media item in the prompt: its index in ChatPromptRequest.media_layouts, and its spans
    media_spans: list[tuple[int, PlaceholderSpans]] = []
    message_boundaries: list[int] = []  # ascending token offsets between messages, for the prefix cache


class TokenizedInputs(TokenizerMessage):
    inputs: list[list[int]]
    truncated_tokens: int = 0


class JsonBody(TokenizerMessage):
    """A serialized HTTP response body, so that the API server never processes a long list of ids."""

    body: bytes


class ScoringInput(Struct, array_like=True):
    """A token sequence for the engine to score."""

    side: str  # "chosen", "rejected", or "" for the whole sample
    tokens: list[int]
    label_positions: list[int]  # the positions whose log-probabilities are summed
    media: list[PromptMedia] = []


class SampleRow(Struct, array_like=True):
    json: bytes  # one sample
    truncated: bool
    scoring_inputs: list[ScoringInput]


class TransformResult(TokenizerMessage):
    rows: list[SampleRow]
    record_errors: list[tuple[int, str]]  # the index and error message of each record that produced no sample


TokenizerRequest = (
    TokenizerInfoRequest
    | ChatPromptRequest
    | RenderChatRequest
    | DecodeMediaRequest
    | RawPromptRequest
    | EmbeddingInputsRequest
    | TokenizeTextRequest
    | DetokenizeIdsRequest
    | TransformBatchRequest
)
TokenizerResponse = (
    TokenizerReady
    | TokenizerErrorResponse
    | TokenizerInfo
    | TokenizedPrompt
    | DecodedMedia
    | TokenizedInputs
    | JsonBody
    | TransformResult
)
