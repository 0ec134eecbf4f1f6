"""The parameters of diffusion models: which apply to the loaded model, and their defaults."""

from typing import Any

from ..errors import build_field_error
from ..ipc.engine_messages import DenoisingParams
from ..settings import Settings
from .params import UNLIMITED_TOKENS, GenerationParams
from .served_model import ServedModel

T_MAX, T_MIN = "diffusion_eb_t_max", "diffusion_eb_t_min"
# Each is a flag and a request field. They are in the order of DenoisingParams' fields.
DENOISING_SETTINGS = (
    "max_denoising_steps",
    "diffusion_block_length",
    T_MAX,
    T_MIN,
    "diffusion_eb_entropy_bound",
    "diffusion_eb_confidence",
)
# The neutral value of each parameter that depends on the preceding tokens, which a diffusion model may not have yet.
CAUSAL_ONLY_PARAMS = {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "reasoning_budget": None}


def get_diffusion_defaults(model: ServedModel) -> dict[str, float]:
    settings = model.server.settings
    defaults = {name: model.sampling_defaults[name] for name in ("top_k", "top_p", "min_p")}
    defaults |= {name: getattr(settings, name) for name in DENOISING_SETTINGS}
    return defaults | {"max_tokens": get_canvas_length(settings, None)}


def get_canvas_length(settings: Settings, max_tokens: int | None) -> int:
    max_length = settings.diffusion_max_canvas
    if max_tokens is None or max_tokens == UNLIMITED_TOKENS:
        return min(settings.diffusion_canvas, max_length)
    if max_tokens > max_length:
        raise build_field_error("max_tokens", f"is {max_tokens}, but --diffusion-max-canvas is {max_length}")
    return max_tokens


def build_denoising_params(model: ServedModel, params: GenerationParams) -> DenoisingParams | None:
    """Return None for a causal model. Reject the parameters that the loaded kind of model cannot honour."""
    settings = model.server.settings
    values: dict[str, Any] = dict(params.denoising_overrides)
    if not model.engine.info.is_diffusion:
        if values or params.report_canvas:
            problem = "applies only to diffusion models, and this model is not one"
            raise build_field_error(next(iter(values), "diffusion_visual"), problem, "unsupported_parameter")
        return None
    if param := find_causal_only_param(params):
        raise build_field_error(param, "cannot apply to a diffusion model; leave it out", "unsupported_parameter")
    if params.report_canvas and not (params.stream and params.choice_count == 1):
        raise build_field_error("diffusion_visual", "needs `stream` to be true, and a single choice")
    if params.temperature is not None:
        if T_MAX in values or T_MIN in values:
            raise build_field_error("temperature", f"sets both `{T_MAX}` and `{T_MIN}`, so give it or them")
        values[T_MAX] = values[T_MIN] = params.temperature
    # A default end of the temperature range moves to stay consistent with the end that the request gives.
    t_max = values.setdefault(T_MAX, max(settings.diffusion_eb_t_max, values.get(T_MIN, 0)))
    t_min = values.setdefault(T_MIN, min(settings.diffusion_eb_t_min, t_max))
    if t_min > t_max:
        raise build_field_error(T_MIN, f"is {t_min:g}, which is above `{T_MAX}`, {t_max:g}")
    return DenoisingParams(*(values.get(name, getattr(settings, name)) for name in DENOISING_SETTINGS))


def find_causal_only_param(params: GenerationParams) -> str | None:
    if params.top_logprob_count is not None:
        return "logprobs"
    if params.constraint:
        return params.constraint.param
    for name, neutral_value in CAUSAL_ONLY_PARAMS.items():
        if getattr(params, name) not in (None, neutral_value):
            return params.param_aliases.get(name, name)
    return None
