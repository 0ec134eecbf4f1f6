// The status under a response: its progress, its statistics, and the recovery action if it is incomplete.

import { createButton, formatCount, h, createNotice, formatPlural } from "./dom.js";

export function formatProgress({ stage, position, read, total, seconds, step, max_steps }) {
  switch (stage) {
    case "loading":
      return "Waiting for the model to load";
    case "busy":
      return `The server is busy. Trying again in ${seconds} s`;
    case "queue":
      return position === 1 ? "Next in the queue" : `Number ${formatCount(position)} in the queue`;
    case "prompt":
      return `Processing the prompt: ${formatCount(read)} of ${formatCount(total)} tokens`;
    case "canvas":
      return `Step ${step} of at most ${max_steps}`;
    case "thinking":
      return "Thinking";
    case "generating":
      return "Generating";
    case "other-tab":
      return "Being generated in another tab";
    default:
      return "Sending";
  }
}

export function createProgressLine(progress) {
  const { stage, read, total } = progress;
  const bar = stage === "prompt" && h("progress", { value: read, max: total, "aria-label": "Prompt processed" });
  return h("p", { class: "progress" }, formatProgress(progress), bar);
}

const countContextTokens = (stats) => stats?.prompt_tokens + stats?.completion_tokens;

const formatDuration = (ms) => (ms < 1000 ? `${formatCount(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

export function createStatsLine({ stats, model }) {
  if (!stats) return null;
  const {
    first_token_ms: firstTokenMs,
    tokens_per_second: speed,
    cached_tokens: cached,
    context_length: limit,
  } = stats;
  const statistics = [
    firstTokenMs != null && `${formatDuration(firstTokenMs)} to first token`,
    speed > 0 && `${speed.toFixed(speed < 10 ? 1 : 0)} tokens/s`,
    stats.denoising_steps > 0 && formatPlural(stats.denoising_steps, "step"),
    cached != null && `${formatCount(cached)} cached`,
    limit && countContextTokens(stats) && `${formatCount(countContextTokens(stats))} of ${formatCount(limit)} context`,
  ];
  return h(
    "p",
    { class: "stats", title: model },
    statistics.map((statistic) => statistic && h("span", {}, `${statistic} `)),
  );
}

export const isContextFull = ({ finish, error, stats }) =>
  error?.code === "context_length_exceeded" ||
  (finish === "length" && stats?.context_length > 0 && countContextTokens(stats) >= stats.context_length);

/** Returns the reason why `response` is incomplete, or null if it is complete. */
export function describeIncompleteResponse(response) {
  if (response.error) {
    return response.error.code === "invalid_api_key" ? "The server needs an API key." : response.error.message;
  }
  if (isContextFull(response)) return "The response filled the model's context.";
  if (response.finish === "length") return "The response was cut short at its token limit.";
  if (response.finish === "stopped") return "You stopped this response.";
  if (!response.finish) return "The page closed before this response ended.";
  return response.content ? null : "The model ended without an answer.";
}

/**
 * With a full context, `dropCount` is the number of messages to drop: null if none suffices, undefined while pending.
 */
export function createRecoveryNotice(response, dropCount) {
  const description = describeIncompleteResponse(response);
  if (!description) return null;
  const resumeButton = createButton("resume", response.content ? "Continue" : "Try again");
  if (!isContextFull(response) || dropCount === undefined) {
    return createNotice(description, [resumeButton], response.error ? "bad" : "");
  }
  if (dropCount === null) {
    const advice = "Leaving out older messages would not make room. Shorten your message, or ask something new.";
    return createNotice(`${description} ${advice}`, [createButton("edit-user-message", "Edit your message")], "warn");
  }
  const messages = formatPlural(dropCount, "message");
  const offer = `The context is full. To make room, the model can stop seeing the first ${messages}.`;
  return createNotice(
    offer,
    [createButton("show-dropped", "Show which", { class: "quiet" }), createButton("drop", "Drop and continue")],
    "warn",
  );
}
