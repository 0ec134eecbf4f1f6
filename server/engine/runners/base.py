"""The base class of the runners whose outputs are all sent without delay."""

from ...ipc.engine_messages import EngineOutput


class BaseRunner:
    def __init__(self) -> None:
        self._outputs: list[EngineOutput] = []

    @property
    def has_urgent_outputs(self) -> bool:
        return bool(self._outputs)

    def take_outputs(self) -> list[EngineOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs
