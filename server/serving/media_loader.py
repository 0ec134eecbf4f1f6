"""Loads the images, video frames and audio of one request: from URLs to decoded data and placeholder layouts."""

from collections.abc import Sequence
from typing import Any

from ..errors import InvalidRequestError, UnavailableError, build_field_error
from ..ipc.engine_messages import DecodedMedia, EngineLayoutRequest, Modality, PlaceholderLayout, PromptMedia
from ..ipc.tokenizer_messages import DecodeMediaRequest, TokenizedPrompt
from .engine_client import engine_request_ids, run_to_completion
from .params import MediaSource
from .served_model import ServedModel

MAX_MEDIA_ITEMS = 256  # in one request; each frame of a video is one
MAX_REQUEST_MEDIA_BYTES, MAX_TOTAL_MEDIA_BYTES = 256 << 20, 512 << 20  # decoded
ENCODER_MODALITIES: dict[str, Modality] = {"image": "image", "video": "image", "audio": "audio"}


class MediaLoader:
    """The decoded bytes count against the server's limit until `release`, once for each sequence that can run."""

    def __init__(self, model: ServedModel, client_id: str, sequence_count: int = 1) -> None:
        self._model, self._client_id = model, client_id
        self._copy_count = min(sequence_count, model.server.settings.batch)
        self._items: list[DecodedMedia] = []
        self._byte_count = 0

    async def load(self, messages: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[PlaceholderLayout]]:
        """Return `messages` with a bare part such as {"type": "image"} for each MediaSource, and each one's layout."""
        bare_messages, sources = extract_sources(messages, self._model.engine.info.modalities)
        self._validate_sources(sources)
        layouts = []
        layouts_by_shape: dict[tuple[Modality, int, int, bool], PlaceholderLayout] = {}
        for source in sources:
            try:
                media = await self._decode(source)
                if (shape := (media.modality, media.width, media.height, media.low_detail)) not in layouts_by_shape:
                    request = EngineLayoutRequest(next(engine_request_ids), *shape)
                    layouts_by_shape[shape] = await self._request_layout(request)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"`{source.param}`: {error.message}", source.param, error.code) from None
            layouts.append(layouts_by_shape[shape])
        return bare_messages, layouts

    def get_prompt_media(self, prompt: TokenizedPrompt) -> list[PromptMedia]:
        return [PromptMedia(self._items[index], spans) for index, spans in prompt.media_spans]

    def release(self) -> None:
        for media in self._items:
            media.data = b""  # a traceback or a reference cycle may keep the engine requests alive for a while
        self._model.server.media_bytes -= self._byte_count
        self._items, self._byte_count = [], 0

    def _validate_sources(self, sources: list[MediaSource]) -> None:
        modalities = self._model.engine.info.modalities
        for source in sources:
            if source.modality not in modalities:
                problem = f"is {source.modality} input, but the modalities of {self._model.name} are {modalities}"
                part_param = source.param.partition(".video[")[0]
                raise build_field_error(part_param, problem, "modality_not_supported")
        if len(sources) > MAX_MEDIA_ITEMS:
            message = f"The request has {len(sources)} images, frames and audio clips; the limit is {MAX_MEDIA_ITEMS}."
            raise InvalidRequestError(message, "messages", "too_much_media")

    async def _decode(self, source: MediaSource) -> DecodedMedia:
        model, server = self._model, self._model.server
        data: str | bytes = source.url
        if source.url[:5].lower() != "data:":
            from .media_fetch import fetch_media  # the HTTP client is large, and few servers need it

            data = await fetch_media(source.url, server.settings.allow_media_host or ())
        modality, sample_rate = ENCODER_MODALITIES[source.modality], model.engine.info.audio_sample_rate
        request = DecodeMediaRequest(modality, data, source.low_detail, sample_rate)
        media = await model.tokenizer_pool.decode_media(request, self._client_id)
        byte_count = len(media.data) * self._copy_count
        if self._byte_count + byte_count > MAX_REQUEST_MEDIA_BYTES:
            message = f"The decoded media, counted once for each choice, exceed {MAX_REQUEST_MEDIA_BYTES >> 20} MiB."
            raise InvalidRequestError(message, code="too_much_media")
        if server.media_bytes + byte_count > MAX_TOTAL_MEDIA_BYTES:
            server.metrics.rejected_requests += 1
            raise UnavailableError(
                "The server's buffers for decoded media are full. Try again soon.", code="server_busy"
            )
        self._byte_count += byte_count
        server.media_bytes += byte_count
        self._items.append(media)
        return media

    async def _request_layout(self, request: EngineLayoutRequest) -> PlaceholderLayout:
        output = await run_to_completion(self._model.engine, request)
        if output.error_code:
            raise UnavailableError(output.error, code=output.error_code)
        if output.finish_reason == "error":
            raise InvalidRequestError(output.error, code="invalid_media")
        return output.layout


def extract_sources(
    messages: Sequence[dict[str, Any]], modalities: list[str]
) -> tuple[list[dict[str, Any]], list[MediaSource]]:
    sources: list[MediaSource] = []

    def replace_source(part: object, role: str) -> object:
        if not isinstance(part, MediaSource):
            return part
        # An agent cannot take a tool's result back, so an error would end its conversation. The model is told instead.
        if role == "tool" and part.modality not in modalities:
            return {"type": "text", "text": f"[The tool returned {part.modality} data, which this model cannot read.]"}
        sources.append(part)
        return {"type": ENCODER_MODALITIES[part.modality]}

    bare_messages = [
        message | {"content": [replace_source(part, message["role"]) for part in content]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in messages
    ]
    return bare_messages, sources
