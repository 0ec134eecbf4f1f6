"""Resolves a request head to a route or a rejection, before the body is read."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from ..errors import RequestError
from .access import AccessControl, build_options_response
from .handler_types import ErrorFormatter, Handler, Response, Route, build_error_response
from .head_parser import RequestHead
from .http_errors import HttpError
from .limits import MAX_CACHED_HEAD_BYTES, MAX_CACHED_HEADS

RoutesByMethod = dict[str, Route]


@dataclass(frozen=True, slots=True)
class RoutingResult:
    """Holds either a `route` or a `rejection`. `format_error` applies to every error of the request."""

    format_error: ErrorFormatter
    route: Route | None = None
    rejection: Response | None = None
    key_digest: str = ""
    cors_headers: bytes = b""


class Router:
    def __init__(
        self,
        routes: Iterable[Route],
        access: AccessControl,
        file_handler: Handler | None,
        default_format_error: ErrorFormatter,
    ) -> None:
        self.default_format_error = default_format_error
        self._access = access
        self._routes_by_path: dict[str, RoutesByMethod] = {}
        for route in routes:
            path_routes = self._routes_by_path.setdefault(route.path.rstrip("/"), {})
            path_routes[route.method] = route
            if route.method == "GET":
                path_routes["HEAD"] = route
        self._file_route = file_handler and Route("GET", "/*", file_handler, public=True, survives_half_close=True)
        self._resolve_cached = lru_cache(MAX_CACHED_HEADS)(self._resolve_uncached)

    def resolve_route(self, head: RequestHead) -> RoutingResult:
        return self._resolve_cached(head) if head.size <= MAX_CACHED_HEAD_BYTES else self._resolve_uncached(head)

    def _resolve_uncached(self, head: RequestHead) -> RoutingResult:
        path_routes = self._match_path(head.path.rstrip("/"))
        format_error = self._select_error_formatter(head.method, path_routes)
        cors_headers = b""
        try:
            self._access.check_host(head)
            cors_headers = self._access.check_origin(head)
            route = self._match_method(head, path_routes)
            key_digest = "" if route.public else self._access.check_key(head)
        except RequestError as error:
            rejection = build_error_response(error, format_error)
            return RoutingResult(format_error, rejection=rejection, cors_headers=cors_headers)
        return RoutingResult(format_error, route, key_digest=key_digest, cors_headers=cors_headers)

    def _match_path(self, path: str) -> RoutesByMethod:
        """Return the routes of `path`, or else of the first pattern ending in "/*" that it matches."""
        if path in self._routes_by_path:
            return self._routes_by_path[path]
        for pattern, path_routes in self._routes_by_path.items():
            if pattern.endswith("/*") and path.startswith(pattern[:-1]):
                return path_routes
        return {}

    def _select_error_formatter(self, method: str, path_routes: RoutesByMethod) -> ErrorFormatter:
        """Return the formatter of `method`'s route. A method with no route gets that of the path's first route."""
        route = path_routes.get(method) or next(iter(path_routes.values()), None)
        return route.format_error if route and route.format_error else self.default_format_error

    def _match_method(self, head: RequestHead, path_routes: RoutesByMethod) -> Route:
        if head.method in path_routes:
            return path_routes[head.method]
        if self._file_route and not path_routes and head.method in ("GET", "HEAD"):
            return self._file_route
        allowed_methods = ", ".join([*(path_routes or ["GET", "HEAD"]), "OPTIONS"])
        if head.method == "OPTIONS":
            return Route("OPTIONS", head.path, lambda _: build_options_response(head, allowed_methods), public=True)
        if path_routes or (self._file_route and head.path == "/"):
            raise HttpError(405, f"{head.path[:100]} takes only {allowed_methods}.", {"Allow": allowed_methods})
        raise HttpError(404, f"There is no route {head.path[:100]}.")
