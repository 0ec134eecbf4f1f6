// Image attachments in the message box, from the file picker, the clipboard or drag and drop.

import { getCurrentConversation } from "./navigation.js";
import {
  announce,
  getElement,
  h,
  createIconButton,
  patchChildren,
  createNotice,
  onAction,
  formatPlural,
} from "./dom.js";
import { supportsVision } from "./server.js";
import { stateChanged } from "./signals.js";
import { updateConversation } from "./store.js";

const MAX_SIDE_PX = 1536; // limits the request size: every turn resends all earlier images
const MAX_PNG_URL_LENGTH = 400_000; // a larger PNG is probably a photograph, so JPEG is used
const MAX_MEGABYTES = 50;
const MAX_IMAGES = 8;

const fileInput = getElement("image-file");
let errorText;
let renderedImages;
let pendingAttachCount = 0;

export const isAttaching = () => pendingAttachCount > 0;

export const getAttachedImages = () => getCurrentConversation().draft_images ?? [];

export const createThumbnails = (urls) => urls.map((src, i) => h("img", { src, alt: `Image ${i + 1}` }));

/**
 * Returns `file` as a downscaled data URL. Re-encoding applies the EXIF orientation and strips metadata such as
 * location.
 */
async function encodeImage(file) {
  if (!supportsVision()) throw new Error("this model does not support images");
  if (file.size > MAX_MEGABYTES * 1e6) throw new Error(`it is larger than ${MAX_MEGABYTES} MB`);
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) throw new Error("it is not an image that this browser can read");
  const scale = Math.min(MAX_SIDE_PX / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.round(side * scale) || 1);
  const canvas = h("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  const png = canvas.toDataURL();
  return png.length <= MAX_PNG_URL_LENGTH ? png : canvas.toDataURL("image/jpeg", 0.88);
}

async function attachFiles(files) {
  const conversation = getCurrentConversation();
  errorText = undefined;
  pendingAttachCount++;
  for (const file of files) {
    try {
      const url = await encodeImage(file);
      const urls = [...(conversation.draft_images ?? []), url];
      if (urls.length > MAX_IMAGES) throw new Error(`a message holds ${MAX_IMAGES} images at most`);
      updateConversation(conversation, { draft_images: urls });
      announce(`${formatPlural(urls.length, "image")} attached`);
    } catch (error) {
      errorText = `${errorText ?? ""}“${file.name}” was not attached: ${error.message}. `;
    }
  }
  pendingAttachCount--;
  stateChanged.emit();
}

export function renderAttachments() {
  getElement("attach").hidden = !supportsVision();
  patchChildren(getElement("image-notice"), [
    errorText && createNotice(errorText, [createIconButton("dismiss", "close", "Dismiss")], "warn"),
  ]);
  if (renderedImages === getCurrentConversation().draft_images) return;
  renderedImages = getCurrentConversation().draft_images;
  const createAttachment = (thumbnail, i) =>
    h("div", {}, thumbnail, createIconButton("remove", "close", `Remove image ${i + 1}`, { value: i }));
  patchChildren(getElement("attached"), createThumbnails(getAttachedImages()).map(createAttachment));
}

onAction(getElement("dock"), {
  attach: () => fileInput.click(),
  remove({ value }) {
    updateConversation(getCurrentConversation(), { draft_images: getAttachedImages().toSpliced(value, 1) });
    getElement("prompt").focus();
  },
  dismiss() {
    errorText = undefined;
    stateChanged.emit();
    getElement("prompt").focus();
  },
});

fileInput.addEventListener("change", () => {
  attachFiles([...fileInput.files]);
  fileInput.value = "";
});
getElement("prompt").addEventListener("paste", (event) => {
  const { files } = event.clipboardData;
  // Spreadsheets copy text plus an image of the cells (paste the text); file managers a file plus its name (attach it).
  const text = event.clipboardData.getData("text/plain");
  if (!files.length || (text && !text.includes(files[0].name))) return;
  event.preventDefault();
  attachFiles([...files]);
});
for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (name === "drop") attachFiles([...event.dataTransfer.files]);
  });
}
