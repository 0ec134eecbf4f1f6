// HTTP client for the server. Paths are relative, so the page works under a reverse proxy's path prefix.

import { browserStorage, tabStorage } from "./web-storage.js";

export class ApiError extends Error {
  constructor(code, message, response) {
    super(message);
    Object.assign(this, { code, status: response?.status, retryAfter: Number(response?.headers.get("Retry-After")) });
  }
}

export const getApiKey = () => tabStorage.get("key") ?? browserStorage.get("key");

export function setApiKey(key, remember) {
  tabStorage.set("key", key);
  browserStorage.set("key", remember ? key : null);
}

async function sendRequest(path, body, signal) {
  const headers = getApiKey() ? { Authorization: `Bearer ${getApiKey()}` } : {};
  const postOptions = body && { method: "POST", body: JSON.stringify(body) };
  if (postOptions) headers["Content-Type"] = "application/json";
  const response = await fetch(path, { headers, signal, cache: "no-store", ...postOptions }).catch(() => {
    throw new ApiError("offline", "The server cannot be reached.");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({})); // a proxy's error page is not JSON
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(error?.code ?? null, message, response);
}

export const getInfo = async () => (await sendRequest("info", null, AbortSignal.timeout(10_000))).json();

export const countTokens = async (body) => (await (await sendRequest("tokenize", body)).json()).count;

/**
 * POSTs `body` to /generate and calls `onEvent` for each server-sent event. Throws on an error or a truncated stream.
 */
export async function streamGeneration(body, signal, onEvent) {
  const response = await sendRequest("generate", { ...body, stream: true, progress: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  let finished = false;
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.code, event.error.message);
      finished ||= Boolean(event.finish_reason);
      onEvent(event);
    }
  }
  if (!finished) throw new ApiError("offline", "The connection was lost before the response ended.");
}

/** Returns a curl command without the API key. `body` goes in a quoted here-document, so the shell expands nothing. */
export function formatCurlCommand(body) {
  const url = new URL("generate", location.href).href.replaceAll("'", "%27");
  return [
    `curl -N '${url}' -H 'Content-Type: application/json' \\`,
    ...(getApiKey() ? ['  -H "Authorization: Bearer $TOKENWEIR_API_KEY" \\'] : []),
    "  --data-binary @- <<'JSON'",
    JSON.stringify({ ...body, stream: true }, null, 2),
    "JSON\n",
  ].join("\n");
}
