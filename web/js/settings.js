// The settings dialog: the current conversation's system prompt and sampling parameters, and "Copy as curl".

import { formatCurlCommand } from "./api.js";
import { getDraft, isComposerEmpty } from "./composer.js";
import { getCurrentConversation } from "./navigation.js";
import { getElement, copyToClipboard, formatCount, h } from "./dom.js";
import { getAttachedImages } from "./images.js";
import { buildRequestBody, getSupportedOptions } from "./request.js";
import { isDiffusion, server } from "./server.js";
import { stateChanged } from "./signals.js";
import { updateConversation } from "./store.js";
import { getDroppedCount, getSelectedBranch } from "./tree.js";

const FIELDS = {
  temperature: { label: "Temperature", min: 0, max: 5 },
  top_p: { label: "Top p", min: 0, max: 1 },
  top_k: { label: "Top k", min: 0, max: 1_000_000, integer: true },
  min_p: { label: "Min p", min: 0, max: 1 },
  repeat_penalty: { label: "Repeat penalty", min: 0.1, max: 10 },
  max_denoising_steps: { label: "Steps", min: 1, max: 120, integer: true },
  max_tokens: { label: "Token limit", min: 1, max: 1_000_000, integer: true, unsetLabel: "none" },
  seed: { label: "Seed", min: 0, max: 2 ** 32 - 1, integer: true, unsetLabel: "random" },
};

const dialog = getElement("settings");
const form = dialog.querySelector("form");
let renderedSettings;
let committedSettings; // the values from before the current edit of a field

for (const [name, { label, integer }] of Object.entries(FIELDS)) {
  const input = h("input", {
    name,
    inputmode: integer ? "numeric" : "decimal",
    autocomplete: "off",
    "aria-describedby": `${name}-error`,
  });
  getElement("thinking").before(
    h("div", {}, h("label", {}, label, input), h("small", { id: `${name}-error`, "aria-live": "polite" })),
  );
}

/** Accepts thousands separators, as in "2,000". Returns NaN for anything but an integer. */
const parseInteger = (text) => (/^(\d+|\d{1,3}([,\s]\d{3})+)$/.test(text) ? Number(text.replace(/\D/g, "")) : NaN);

/** Returns the value of `input`: null if empty, NaN if invalid. Not type="number", which would parse "0,1" as 1. */
function validateField(input) {
  const { min, max, integer } = FIELDS[input.name];
  const text = input.value.trim();
  const number = integer ? parseInteger(text) : Number(text.replace(",", "."));
  const value = text ? number : null;
  const valid = value === null || (value >= min && value <= max);
  const errorText = valid ? "" : `Give a ${integer ? "whole " : ""}number from ${min} to ${formatCount(max)}.`;
  input.setCustomValidity(errorText);
  input.setAttribute("aria-invalid", !valid);
  getElement(`${input.name}-error`).textContent = errorText;
  return valid ? value : NaN;
}

function populateForm() {
  const { settings } = getCurrentConversation();
  renderedSettings = committedSettings = settings;
  form.system.value = settings.system ?? "";
  form.enable_thinking.value = settings.enable_thinking ?? "null";
  getElement("thinking").hidden = !server.info?.model?.thinking;
  for (const [name, { unsetLabel }] of Object.entries(FIELDS)) {
    const defaultValue = server.info?.defaults?.[name];
    form[name].value = settings[name] ?? "";
    const showsDefault = !unsetLabel || (name === "max_tokens" && isDiffusion());
    form[name].placeholder = showsDefault ? (defaultValue == null ? "" : Number(defaultValue.toFixed(3))) : unsetLabel;
    form[name].closest("div").hidden = form[name].disabled = !getSupportedOptions().includes(name);
    validateField(form[name]);
  }
}

function updateSettings(changes) {
  const entries = Object.entries({ ...getCurrentConversation().settings, ...changes }).filter(
    ([, value]) => value !== null,
  );
  renderedSettings = Object.fromEntries(entries);
  updateConversation(getCurrentConversation(), { settings: renderedSettings, updated: Date.now() });
}

/** Returns the request body that Send would use or, if the message box is empty, that of the last response. */
function buildNextRequest() {
  const path = getSelectedBranch(getCurrentConversation()).map(({ message }) => message);
  const dropped = getDroppedCount(path);
  if (!isComposerEmpty()) path.push({ role: "user", content: getDraft(), images: getAttachedImages() });
  else if (!path.length) path.push({ role: "user", content: "Hello" });
  else if (path.at(-1).role === "assistant") path.pop();
  return buildRequestBody(getCurrentConversation().settings, path.slice(dropped));
}

stateChanged.subscribe(() => {
  if (dialog.open && getCurrentConversation().settings !== renderedSettings) populateForm(); // changed by another tab
});
form.addEventListener("input", ({ target }) => {
  if (target === form.system) updateSettings({ system: target.value || null });
  else if (target === form.enable_thinking) updateSettings({ enable_thinking: JSON.parse(target.value) });
  else {
    // An invalid value also reverts its valid prefixes, which were saved as they were typed: the 5 of 50.
    const value = validateField(target);
    updateSettings({ [target.name]: Number.isNaN(value) ? (committedSettings[target.name] ?? null) : value });
  }
});
form.addEventListener("change", () => (committedSettings = getCurrentConversation().settings));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  dialog.close();
});
getElement("reset-sampling").addEventListener("click", () => {
  updateSettings(Object.fromEntries(Object.keys(FIELDS).map((name) => [name, null])));
  populateForm();
});
getElement("curl").addEventListener("click", ({ currentTarget }) =>
  copyToClipboard(formatCurlCommand(buildNextRequest()), currentTarget),
);
getElement("show-settings").addEventListener("click", () => {
  populateForm();
  dialog.showModal();
});
