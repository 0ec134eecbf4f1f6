"""Build a multimodal sample: the template renders one placeholder per media item, which is expanded here."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ..errors import RequestError
from ..ipc.engine_messages import PromptMedia
from ..ipc.tokenizer_messages import DecodeMediaRequest
from ..multimodal.media_decoding import decode_media, open_image, read_audio
from ..tokenization.chat_history import MEDIA_PART_TYPES
from .media_items import MediaItem, extract_media_items, read_source
from .media_layouts import MediaLayout, PatchLayout, PlaceholderExpansion, TileLayout, TokenRun, find_layout
from .record_fields import Record
from .sample_context import IGNORE_INDEX, MEDIA_KEY, Sample, SampleContext


def build_multimodal_sample(record: Record, messages: list[Record], context: SampleContext) -> Sample:
    tokenizer, options = context.tokenizer, context.options
    layout = find_layout(tokenizer, context.config_directory)
    messages, items = extract_media_items(record, messages)
    if unsupported_modality := next(
        (item.modality for item in items if item.modality not in layout.placeholders), None
    ):
        raise ValueError(f"The model does not support {unsupported_modality} input.")
    if isinstance(layout, TileLayout):  # SmolVLM's template supports only images
        messages = list(map(_replace_videos_with_images, messages))
    chat_sample = context.chat(record, messages, media=True)
    ids, labels, truncated = chat_sample["input_ids"], chat_sample["labels"], chat_sample["truncated"]
    placeholder_indices = [index for index, token_id in enumerate(ids) if token_id in layout.placeholders.values()]
    expected_ids = [layout.placeholders[item.modality] for item in items]
    if [ids[index] for index in placeholder_indices] != (
        expected_ids[: len(placeholder_indices)] if truncated else expected_ids
    ):
        raise ValueError("The chat template does not render one placeholder for each media item, in order.")

    builder, consumed_count = _SampleBuilder(layout), 0
    for index, item in zip(placeholder_indices, items, strict=False):
        files, expansion = _load_item(item, layout, options.media_directory)
        begin, end = index, index + 1
        if expansion.prefix_text:  # tokenize it together with the preceding text, since the two may merge
            begin, end = index - 1, index + 2
            control_ids = set(tokenizer.control_tokens.values())
            while begin > consumed_count and ids[begin - 1] not in control_ids and labels[begin - 1] == IGNORE_INDEX:
                begin -= 1
            text = b"".join(map(tokenizer.get_piece, ids[begin : index - 1])).decode() + expansion.prefix_text
            expansion.runs.insert(0, TokenRun(tokenizer.encode_plain(text)))
        builder.add_text(ids[consumed_count:begin], labels[consumed_count:begin])
        start, consumed_count = len(builder.ids), end
        if start + sum(len(run.ids) for run in expansion.runs) > options.max_seq_len:
            truncated, consumed_count = True, len(ids)  # a trainer cannot use part of an item
            break
        builder.add_item(item.modality, expansion)
        if options.max_score_tokens is not None:
            builder.media += _iter_prompt_media(item, files, builder.masks[item.modality], start)
    builder.add_text(ids[consumed_count:], labels[consumed_count:])
    sample = builder.build_sample(options.max_seq_len, options.zero_placeholders)
    sample["truncated"] |= truncated
    return sample


class _SampleBuilder:
    """Accumulates a sample's ids, labels, masks, grids and positions from text and media items."""

    def __init__(self, layout: MediaLayout) -> None:
        self.ids: list[int] = []
        self.masks: dict[str, list[int]] = {modality: [] for modality in MEDIA_PART_TYPES}
        self.media: list[PromptMedia] = []
        self._layout = layout
        self._labels: list[int] = []
        self._grids: dict[str, list[list[int]]] = {modality: [] for modality in MEDIA_PART_TYPES}
        self._positions: list[tuple[float, float, float]] = []
        self._next_position: float = 0  # each run starts past every position before it, on all axes

    def add_text(self, ids: list[int], labels: list[int]) -> None:
        self._add_run(TokenRun(ids), labels, None)

    def add_item(self, modality: str, expansion: PlaceholderExpansion) -> None:
        self._grids[modality].append(expansion.grid)
        for run in expansion.runs:
            self._add_run(run, [IGNORE_INDEX] * len(run.ids), modality)

    def build_sample(self, max_length: int, zero_placeholders: bool) -> Sample:
        ids, placeholders = self.ids[:max_length], set(self._layout.placeholders.values())
        sample: Sample = {
            "input_ids": [0 if token_id in placeholders else token_id for token_id in ids]
            if zero_placeholders
            else ids,
            "labels": self._labels[:max_length],
            "truncated": len(self.ids) > max_length,
            MEDIA_KEY: (ids, self.media),
        }
        sample |= {f"{modality}_mask": mask[:max_length] for modality, mask in self.masks.items()}
        sample |= {f"{modality}_grids": grids for modality, grids in self._grids.items()}
        position_type, positions = self._layout.position_type, self._positions[:max_length]
        rows: list[Any] | None = (
            [list(map(position_type, row)) for row in zip(*positions, strict=True)] if position_type else None
        )
        return sample | {"position_ids": rows or list(range(len(ids)))}

    def _add_run(self, run: TokenRun, labels: list[int], modality: str | None) -> None:
        self.ids += run.ids
        self._labels += labels
        for name, mask in self.masks.items():
            mask += (
                [int(token_id == self._layout.placeholders[name]) for token_id in run.ids]
                if name == modality
                else [0] * len(labels)
            )
        if run.ids and self._layout.position_type:
            start, offsets = self._next_position, run.positions or [(step, step, step) for step in range(len(run.ids))]
            self._positions += [(start + time, start + row, start + column) for time, row, column in offsets]
            self._next_position = max(self._positions[-1]) + 1


def _replace_videos_with_images(message: Record) -> Record:
    if not isinstance(parts := message.get("content"), list):
        return message
    return {**message, "content": [{"type": "image"} if part == {"type": "video"} else part for part in parts]}


def _load_item(item: MediaItem, layout: MediaLayout, directory: str | None) -> tuple[list[bytes], PlaceholderExpansion]:
    """Return the item's files and its expansion. Files are decoded fully, to detect corrupt ones before training."""
    try:
        files = [read_source(source, directory) for source in item.sources]
        if item.modality == "audio":
            assert isinstance(layout, PatchLayout)
            samples, sample_rate = read_audio(files[0])
            return files, layout.expand_audio(len(samples), sample_rate)
        sizes = [open_image(file).size for file in files]
        return files, layout.expand_video(sizes, item.fps) if item.modality == "video" else layout.expand_image(
            sizes[0]
        )
    except (RequestError, ValueError, OSError) as error:
        raise ValueError(f"{item.name}: {error}") from None


def _iter_prompt_media(item: MediaItem, files: list[bytes], mask: list[int], start: int) -> Iterator[PromptMedia]:
    """Yield the decoded media and its token spans for the engine. The item occupies `mask` from `start` to the end."""
    index_ranges = (list(group) for is_masked, group in groupby(range(start, len(mask)), mask.__getitem__) if is_masked)
    spans = [(indices[0], len(indices)) for indices in index_ranges]
    if item.modality == "video":
        for file, span in zip(files, spans, strict=True):
            yield PromptMedia(decode_media(DecodeMediaRequest("image", file, low_detail=True)), [span])
    else:
        yield PromptMedia(decode_media(DecodeMediaRequest("image", files[0])), spans)
