"""The placeholder tokens and positions of an image, video or audio clip, computed from each model family's config."""

import math
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from ..errors import InvalidRequestError
from ..models.hf_config import read_json, read_preprocessor_config
from ..multimodal.placeholders import SmolVlmLayout, load_smolvlm_layout
from ..tokenization.tokenizer import Tokenizer

Size = tuple[int, int]  # width and height
Position = tuple[float, int, int]  # time, row and column
JsonObject = dict[str, Any]

QWEN3_VL = ("qwen3_vl", "qwen3_vl_moe")
QWEN_OMNI = ("qwen2_5_omni", "qwen3_omni_moe")
QWEN_MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", *QWEN3_VL, *QWEN_OMNI)


@dataclass
class TokenRun:
    ids: list[int]
    positions: list[Position] = field(default_factory=list)  # relative to the run's start; empty: sequential


@dataclass
class PlaceholderExpansion:
    """The tokens that replace one media item's placeholder in the rendered template."""

    runs: list[TokenRun]
    grid: list[int]
    prefix_text: str = ""  # text before the runs; if set, the placeholder's two neighbouring tokens are replaced too


class MediaLayout(Protocol):
    placeholders: dict[str, int]  # modality -> the token id that the item's embeddings replace
    position_type: type[float] | None  # the number type of M-RoPE positions; None for one-dimensional positions

    def expand_image(self, size: Size) -> PlaceholderExpansion: ...

    def expand_video(self, sizes: list[Size], fps: float) -> PlaceholderExpansion: ...


@cache
def find_layout(tokenizer: Tokenizer, directory: str | None) -> MediaLayout:
    if directory and (tiles := load_smolvlm_layout(directory)):
        return TileLayout(tokenizer, tiles)
    if directory and read_json(Path(directory, "config.json")).get("model_type") in QWEN_MODEL_TYPES:
        return PatchLayout(tokenizer, Path(directory))
    message = "Multimodal samples need the Hugging Face directory or hub id of a SmolVLM, Qwen-VL or Qwen-Omni model."
    raise InvalidRequestError(message, "type", "model_not_supported")


class TileLayout:
    """SmolVLM: an image is split into square tiles, followed by a downscaled global image."""

    position_type: type[float] | None = None

    def __init__(self, tokenizer: Tokenizer, tiles: SmolVlmLayout) -> None:
        self._tokenizer, self._tiles = tokenizer, tiles
        self.placeholders = dict.fromkeys(["image", "video"], tokenizer.added_tokens["<image>"])

    def expand_image(self, size: Size) -> PlaceholderExpansion:
        grid = self._tiles.compute_grid(*size)
        return PlaceholderExpansion(
            [TokenRun(self._tokenizer.encode(self._tiles.render_placeholder(grid)))], [1, *grid]
        )

    def expand_video(self, sizes: list[Size], fps: float) -> PlaceholderExpansion:
        return PlaceholderExpansion(
            [TokenRun(self._tokenizer.encode(self._tiles.render_placeholder((0, 0))))] * len(sizes), [len(sizes), 0, 0]
        )


class PatchLayout:
    """Qwen-VL and Qwen-Omni: one token per group of merged patches, with an M-RoPE (time, row, column) position."""

    def __init__(self, tokenizer: Tokenizer, directory: Path) -> None:
        config = read_json(directory / "config.json")
        self._tokenizer, self._model_type = tokenizer, config["model_type"]
        self._config = config.get("thinker_config", config)
        self._image_config, self._video_config, self._audio_config = (
            read_preprocessor_config(directory, modality)
            for modality in ("image_processor", "video_processor", "feature_extractor")
        )
        if not self._image_config:
            raise InvalidRequestError(
                "The model's directory has no preprocessor_config.json.", "type", "model_not_supported"
            )
        self.position_type: type[float] | None = float if self._model_type == "qwen3_omni_moe" else int
        modalities = ["image", "video", "audio"] if self._model_type in QWEN_OMNI else ["image", "video"]
        self.placeholders = {
            modality: self._config.get(f"{modality}_token_id") or self._config[f"{modality}_token_index"]
            for modality in modalities
        }

    def expand_image(self, size: Size) -> PlaceholderExpansion:
        merge_size = self._image_config.get("merge_size", 2)
        rows, columns = _compute_grid(
            size, self._image_config.get("patch_size", 14) * merge_size, _read_pixel_range(self._image_config)
        )
        return PlaceholderExpansion(
            [self._build_grid_run("image", [0], rows, columns)], [1, rows * merge_size, columns * merge_size]
        )

    def expand_video(self, sizes: list[Size], fps: float) -> PlaceholderExpansion:
        if len(set(sizes)) > 1:
            raise ValueError("The video's frames differ in size.")
        (width, height), video_config = sizes[0], self._video_config
        merge_size = video_config.get("merge_size", 2)
        temporal_patch_size = video_config.get("temporal_patch_size", 2)
        cell_pixels = video_config.get("patch_size", 14) * merge_size
        step_count = math.ceil(len(sizes) / temporal_patch_size)
        if self._model_type in QWEN3_VL:
            if (scale := cell_pixels / min(width, height)) > 1:
                width, height = int(width * scale), int(height * scale)
            rows, columns = _compute_grid(
                (width, height), cell_pixels, _read_pixel_range(video_config), step_count * temporal_patch_size
            )
            runs, prefix_text = self._add_timestamps(
                self._build_grid_run("video", [0], rows, columns), len(sizes), temporal_patch_size, fps
            )
        else:
            pixel_range = (
                (128 * cell_pixels**2, 768 * cell_pixels**2)
                if self._model_type in QWEN_OMNI
                else _read_pixel_range(video_config)
            )
            rows, columns = _compute_grid((width, height), cell_pixels, pixel_range)
            runs, prefix_text = (
                [
                    self._build_grid_run(
                        "video", self._compute_time_positions(step_count, temporal_patch_size / fps), rows, columns
                    )
                ],
                "",
            )
        return PlaceholderExpansion(runs, [step_count, rows * merge_size, columns * merge_size], prefix_text)

    def expand_audio(self, sample_count: int, sample_rate: int) -> PlaceholderExpansion:
        """Expand a clip of `sample_count` samples at `sample_rate`. The grid holds its spectrogram frame count."""
        sample_count = math.ceil(sample_count * self._audio_config.get("sampling_rate", 16_000) / sample_rate)
        hop_length = self._audio_config.get("hop_length", 160)
        if self._model_type == "qwen2_5_omni":
            max_seconds = self._audio_config.get("chunk_length", 30)
            if sample_count > max_seconds * self._audio_config.get("sampling_rate", 16_000):
                raise ValueError(f"The audio is longer than the {max_seconds} seconds that the model accepts.")
            frame_count = math.ceil(sample_count / hop_length)
            token_count = math.ceil(frame_count / 2) // 2
        else:
            frame_count = sample_count // hop_length
            window_count, remaining_frames = divmod(
                frame_count, 2 * self._config.get("audio_config", {}).get("n_window", 50)
            )
            token_count = 13 * window_count + math.ceil(remaining_frames / 8)
        if not token_count:
            raise ValueError("The audio is too short to produce one token.")
        return PlaceholderExpansion([TokenRun([self.placeholders["audio"]] * token_count)], [frame_count])

    def _build_grid_run(self, modality: str, times: list[float], rows: int, columns: int) -> TokenRun:
        positions = [(time, row, column) for time in times for row in range(rows) for column in range(columns)]
        return TokenRun([self.placeholders[modality]] * len(positions), positions)

    def _compute_time_positions(self, step_count: int, seconds_per_step: float) -> list[float]:
        """Return the temporal position of each of a video's `step_count` temporal patches."""
        if self._model_type == "qwen2_vl":
            return list(range(step_count))
        vision_rate = self._config.get("vision_config", {}).get("tokens_per_second", 4)
        positions_per_second = (
            self._config.get("position_id_per_seconds", 25) if self._model_type in QWEN_OMNI else vision_rate
        )
        times = [round(step * seconds_per_step * positions_per_second, 6) for step in range(step_count)]
        return times if self.position_type is float else list(map(int, times))

    def _add_timestamps(
        self, block: TokenRun, frame_count: int, temporal_patch_size: int, fps: float
    ) -> tuple[list[TokenRun], str]:
        """Repeat `block` for each temporal patch, after its timestamp as text, as Qwen3-VL expects.

        The first timestamp is returned separately, since it is tokenized with the preceding text.
        """
        timestamps = (
            (first / fps + min(first + temporal_patch_size - 1, frame_count - 1) / fps) / 2
            for first in range(0, frame_count, temporal_patch_size)
        )
        prefix_text, *later_timestamps = (f"<{seconds:.1f} seconds>" for seconds in timestamps)
        runs = [TokenRun(self._tokenizer.encode("<|vision_start|>"))]
        for separator in [*(f"{time}<|vision_start|>" for time in later_timestamps), ""]:
            runs += [block, TokenRun(self._tokenizer.encode(f"<|vision_end|>{separator}"))]
        return runs, prefix_text


def _compute_grid(size: Size, cell_pixels: int, pixel_range: tuple[int, int], frame_count: int = 1) -> tuple[int, int]:
    """Return the (rows, columns) of a grid of squares of `cell_pixels`, as Qwen's smart_resize does.

    The grid approximates the aspect ratio of `size`, and keeps the pixel count of all frames within `pixel_range`.
    """
    min_pixels, max_pixels = pixel_range
    area = frame_count * size[0] * size[1]
    columns, rows = (round(length / cell_pixels) for length in size)
    if frame_count * rows * columns * cell_pixels**2 > max_pixels:
        columns, rows = (max(1, math.floor(length / math.sqrt(area / max_pixels) / cell_pixels)) for length in size)
    elif frame_count * rows * columns * cell_pixels**2 < min_pixels:
        columns, rows = (math.ceil(length * math.sqrt(min_pixels / area) / cell_pixels) for length in size)
    return rows, columns


def _read_pixel_range(processor_config: JsonObject) -> tuple[int, int]:
    size = processor_config.get("size") or {}
    return processor_config.get("min_pixels") or size["shortest_edge"], processor_config.get("max_pixels") or size[
        "longest_edge"
    ]
