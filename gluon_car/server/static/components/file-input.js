// Query files from the file picker, drag and drop, or the clipboard.

import { buildUrl, uploadFile } from "../api.js";
import { createButton, createIcon, h } from "../dom.js";
import { loadFiles, saveFiles } from "../file-store.js";
import { navigate } from "../router.js";
import { serverStatus } from "../status.js";
import { combineQueryFiles } from "./query-files.js";
import { showErrorToast } from "./toast.js";

/** @import {QueryParams} from "../api.js" */

const DROP_HINT_TIMEOUT_MS = 400;

export function installFileDropHandlers() {
  const getTargetRoute = () => (location.pathname === "/classify" ? "/classify" : "/search");
  const hideDropHint = () => delete document.body.dataset.dropHint;
  let hintTimer = 0;
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    document.body.dataset.dropHint = `Drop it to ${getTargetRoute().slice(1)}`;
    clearTimeout(hintTimer);
    hintTimer = setTimeout(hideDropHint, DROP_HINT_TIMEOUT_MS);
  });
  /** @param {Event} event @param {DataTransfer | null} transfer */
  const handleTransfer = (event, transfer) => {
    if (!transfer?.files.length) return;
    event.preventDefault();
    hideDropHint();
    const isDirectory = transfer.items[0].webkitGetAsEntry()?.isDirectory;
    if (isDirectory) showErrorToast("that is a folder; drop one file");
    else navigateWithFiles(getTargetRoute(), [...transfer.files]);
  };
  addEventListener("drop", (event) => handleTransfer(event, event.dataTransfer));
  addEventListener("paste", (event) => handleTransfer(event, event.clipboardData));
}

/** @param {string} route the page that receives the selected files */
export function openFilePicker(route) {
  const input = h("input", { type: "file", multiple: true });
  input.addEventListener(
    "change",
    () => input.files?.length && navigateWithFiles(route, [...input.files]),
  );
  input.click();
}

/** @param {string} route @param {string} text */
export function createFilePickerButton(route, text = "Choose a file") {
  const attributes = { class: "button primary" };
  return createButton([createIcon("upload"), text], () => openFilePicker(route), attributes);
}

/**
 * Upload the current history entry's file to `path`, and resolve to the response.
 * Resolves to undefined if the file is not stored, as after a deep link.
 * @param {string} path
 * @param {QueryParams} params
 * @param {AbortSignal} signal
 */
export async function fetchFileResult(path, params, signal) {
  const [file] = (await loadFiles(history.state?.fileId)) ?? [];
  return file && uploadFile(path, file, params, signal);
}

/** @param {string} route @param {File[]} files a shape or an image, with the files that it needs */
async function navigateWithFiles(route, files) {
  try {
    const file = await combineQueryFiles(files, serverStatus.upload_limit);
    const model = route === location.pathname && new URLSearchParams(location.search).get("model");
    const url = buildUrl(route, { file: file.name, model: model || null });
    navigate(url, { fileId: saveFiles([file]) });
  } catch (error) {
    showErrorToast(/** @type {Error} */ (error).message);
  }
}
