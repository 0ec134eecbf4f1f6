// Builds the request for a conversation branch, and computes how to truncate a branch that exceeds the context.

import { countTokens } from "./api.js";
import { supportsVision, isDiffusion, server } from "./server.js";

const RESPONSE_CONTEXT_FRACTION = 0.25; // left free after truncation
const COMMON_OPTIONS = ["temperature", "top_k", "top_p", "min_p", "max_tokens", "seed", "enable_thinking"];

/** Returns the names of the settings that the loaded model accepts. The others stay stored but are not sent. */
export const getSupportedOptions = () => [...COMMON_OPTIONS, isDiffusion() ? "max_denoising_steps" : "repeat_penalty"];

function toApiMessage({ role, content, images }) {
  if (!images.length) return { role, content };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}

/**
 * Returns {messages}, or {prompt} without a chat template. The server continues a final, non-empty assistant message.
 */
function buildModelInput(settings, path) {
  const messages = settings.system?.trim() ? [{ role: "system", content: settings.system, images: [] }] : [];
  for (const { role, content, ...message } of path) {
    const images = [...((supportsVision() && message.images) || [])];
    const previous = messages.at(-1);
    if (!content && !message.images?.length) continue;
    // A failed response leaves two consecutive user turns, which many chat templates reject, so they are merged.
    if (previous?.role !== role) messages.push({ role, content, images });
    else {
      previous.content = [previous.content, content].filter(Boolean).join("\n\n");
      previous.images.push(...images);
    }
  }
  if (server.info?.model?.chat_template === false) return { prompt: messages.map(({ content }) => content).join("") };
  return { messages: messages.map(toApiMessage) };
}

export function buildRequestBody(settings, path) {
  const body = { ...buildModelInput(settings, path), max_tokens: -1 };
  for (const name of getSupportedOptions()) if (settings[name] != null) body[name] = settings[name];
  if (isDiffusion()) body.max_tokens = Math.min(body.max_tokens, server.info.limits.max_canvas);
  return body;
}

/** Returns how many leading messages to drop, in whole turns and above `alreadyDropped`; null if no count suffices. */
export async function countMessagesToDrop(settings, path, alreadyDropped, contextLength) {
  const turnIndexes = path.flatMap((message, i) => (message.role === "user" && i > alreadyDropped ? [i] : []));
  function countTokensFrom(startIndex) {
    const { messages, prompt } = buildModelInput(settings, path.slice(startIndex));
    return countTokens({ messages, text: prompt }).catch((error) => {
      if (error.status === 400 || error.status === 413) return Infinity; // over the limits of /tokenize
      throw error;
    });
  }
  if (!turnIndexes.length || (await countTokensFrom(turnIndexes.at(-1))) >= contextLength - 1) return null;
  let [low, high] = [0, turnIndexes.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((await countTokensFrom(turnIndexes[middle])) <= contextLength * (1 - RESPONSE_CONTEXT_FRACTION)) high = middle;
    else low = middle + 1;
  }
  return turnIndexes[low];
}
