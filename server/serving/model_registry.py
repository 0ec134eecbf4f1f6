"""Owns the served model: loads it, reloads it when its files change, and says whether requests can be accepted."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from ..errors import RequestError, StartupError, UnavailableError
from ..models.snapshot import FILES_CHANGED, FileSnapshot
from .served_model import ServedModel, ServerState

log = logging.getLogger("tokenweir")

MIN_RELOAD_DELAY, MAX_RELOAD_DELAY = 0.5, 10.0  # seconds after a failed reload; the delay doubles
ModelLoader = Callable[[Sequence[str]], Awaitable[ServedModel]]  # takes more paths to watch than the model's own


class ModelRegistry:
    def __init__(self, server: ServerState, load_model: ModelLoader) -> None:
        self.server = server
        self.default_model: ServedModel | None = None  # None while it loads
        self._load_model = load_model
        self._reload_failed = False

    @property
    def status(self) -> str:
        if self.server.draining:
            return "draining"
        if model := self._get_current_model():
            return model.status
        return "failed" if self._reload_failed else "loading"

    def build_unavailable_error(self) -> UnavailableError:
        """Say why `status` is not "ok"."""
        if self.server.draining:
            return UnavailableError("The server is shutting down.", code="shutting_down")
        if model := self._get_current_model():
            return model.build_unavailable_error()
        if self._reload_failed:
            message = "The model's files changed on disk and cannot be loaded. The server's log has the cause."
            return UnavailableError(message, code="engine_failed")
        return UnavailableError("The model is still loading.", code="model_loading")

    def get_default_model(self) -> ServedModel:
        if self.default_model is None:
            raise self.build_unavailable_error()
        return self.default_model

    @contextlib.asynccontextmanager
    async def acquire(self, name: str | None) -> AsyncIterator[ServedModel]:
        """Yield the model for one request. There is one model, and it answers to any `name`."""
        yield self.get_default_model()

    def check_admission(self, client_id: str) -> None:
        """Raise if this client's next request could not be queued. While the engine restarts it can, and it waits."""
        try:
            if self.status not in ("ok", "restarting"):
                raise self.build_unavailable_error()
            self.get_default_model().queue.check_capacity(client_id)
        except RequestError:
            self.server.metrics.rejected_requests += 1
            raise

    async def keep_loaded(
        self, on_load: Callable[[ServedModel], None], cancel_requests: Callable[[RequestError], None]
    ) -> None:
        """Load the model. When its files change, cancel the accepted requests and replace all its processes."""
        model = self.default_model = await self._load_model(())
        gc.freeze()  # so that no collection walks the objects of start-up while tokens are streaming
        while True:
            on_load(model)
            await model.files.wait_for_change()
            log.warning("%s Reloading it.", FILES_CHANGED)
            self.default_model = None
            cancel_requests(UnavailableError(FILES_CHANGED, code="engine_failed"))
            await model.exit_stack.aclose()
            model = self.default_model = await self._reload_model(model.files)
            self._reload_failed = False

    async def aclose(self) -> None:
        if self.default_model:
            await self.default_model.exit_stack.aclose()

    def _get_current_model(self) -> ServedModel | None:
        """A request can detect changed files a few event loop iterations before `keep_loaded` unloads the model."""
        model = self.default_model
        return model if model and not model.files.changed.is_set() else None

    async def _reload_model(self, files: FileSnapshot) -> ServedModel:
        delay = MIN_RELOAD_DELAY
        while True:
            await files.wait_until_stable()
            try:
                # A model loads without its projector, so the return of a deleted one must count as a change.
                return await self._load_model(files.list_missing_paths())
            except (StartupError, OSError) as error:
                log.error("Cannot reload the model. Retrying in %g s. %s", delay, error)
            self._reload_failed = True
            await asyncio.sleep(delay)
            delay = min(2 * delay, MAX_RELOAD_DELAY)
