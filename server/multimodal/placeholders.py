"""Compute SmolVLM's image placeholder tokens from its config files. A served model gets them from its projector."""

import math
from dataclasses import dataclass
from pathlib import Path

from ..models.hf_config import read_json, read_preprocessor_config

Grid = tuple[int, int]  # rows and columns of tiles; (0, 0) means only the global image
TILE_DELIMITER = "<fake_token_around_image>"


@dataclass(frozen=True)
class SmolVlmLayout:
    longest_edge: int
    tile_edge: int
    tile_tokens: int

    def compute_grid(self, width: int, height: int, low: bool = False) -> Grid:
        if low or self.longest_edge <= self.tile_edge:
            return 0, 0
        width, height = scale_to_long_edge(width, height, self.longest_edge)
        return math.ceil(height / self.tile_edge), math.ceil(width / self.tile_edge)

    def render_placeholder(self, grid: Grid) -> str:
        """Return the text that replaces one <image> placeholder."""
        tile, (rows, columns) = "<image>" * self.tile_tokens, grid
        lines = (
            "".join(f"{TILE_DELIMITER}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) for y in range(rows)
        )
        tiles = "\n".join(lines) + "\n\n" if rows else ""
        return f"{tiles}{TILE_DELIMITER}<global-img>{tile}{TILE_DELIMITER}"


def load_smolvlm_layout(directory: str | Path) -> SmolVlmLayout | None:
    """Read the layout from the config files in `directory`, or return None for another architecture."""
    config, preprocessor = read_json(Path(directory, "config.json")), read_preprocessor_config(Path(directory))
    if config.get("model_type") not in ("idefics3", "smolvlm") or not preprocessor:
        return None
    tile_edge = preprocessor["max_image_size"]["longest_edge"]
    longest_edge = preprocessor["size"]["longest_edge"] if preprocessor.get("do_image_splitting", True) else tile_edge
    tokens_per_side = tile_edge // config["vision_config"]["patch_size"] // config.get("scale_factor", 2)
    return SmolVlmLayout(longest_edge, tile_edge, tokens_per_side * tokens_per_side)


def scale_to_long_edge(width: int, height: int, long_edge: int) -> tuple[int, int]:
    """Scale a size so that its long edge is `long_edge`, rounding the short edge as transformers does."""
    short_edge = int(long_edge / (width / height) if width >= height else long_edge * (width / height))
    short_edge = max(1, short_edge + short_edge % 2)
    return (long_edge, short_edge) if width >= height else (short_edge, long_edge)
