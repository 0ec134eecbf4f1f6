// The server's state, updated by polling /info.

import { getInfo } from "./api.js";
import { stateChanged } from "./signals.js";

/** `state` is the status from /info, or "connecting", "offline" or "locked". `info` is the last successful response. */
export const server = { state: "connecting", info: null, onPoll: null };

export const supportsVision = () => server.info?.model?.modalities?.includes("image");

export const isDiffusion = () => server.info?.model?.diffusion;

const serializeStatus = () => JSON.stringify([server.state, server.info?.model]);
let pollTimer;
let latestRequest;

/** Polls /info now. Resolves once `server` reflects this request or a later one. */
export function refreshServerInfo() {
  clearTimeout(pollTimer);
  const request = getInfo()
    .catch((error) => error)
    .then((result) => (request === latestRequest ? applyInfoResult(result) : latestRequest));
  return (latestRequest = request);
}

function applyInfoResult(result) {
  const previousStatus = serializeStatus();
  if (result instanceof Error) server.state = result.code === "invalid_api_key" ? "locked" : "offline";
  else Object.assign(server, { state: result.status, info: result });
  if (previousStatus !== serializeStatus()) stateChanged.emit();
  server.onPoll?.(result instanceof Error ? null : result);
  const pollSlowly = server.state === "ok" && !server.onPoll;
  if (!document.hidden && server.state !== "locked") {
    pollTimer = setTimeout(refreshServerInfo, pollSlowly ? 10_000 : 1000);
  }
}

for (const name of ["online", "offline", "visibilitychange"]) addEventListener(name, refreshServerInfo);
