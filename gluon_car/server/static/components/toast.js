// Toast notifications. Each replaces the previous one.

import { createIconButton, getStaticElement, h, setChildren } from "../dom.js";
import { formatSentence } from "../format.js";

const TOAST_TIMEOUT_MS = 6000;

for (const eventType of ["mutation", "urlchange"]) {
  addEventListener(eventType, () => document.querySelector(".toast.error")?.remove());
}

/** @param {string} text @param {Node} [action] */
export function showToast(text, action) {
  const toast = mountToast("toast", text, action);
  setTimeout(() => toast.remove(), TOAST_TIMEOUT_MS);
}

/**
 * Show a toast that stays until the next successful change or navigation.
 * @param {string} message
 */
export function showErrorToast(message) {
  mountToast("toast error", formatSentence(message));
}

/** @param {string} className @param {string} text @param {Node} [action] */
function mountToast(className, text, action) {
  const closeButton = createIconButton("close", "Close", () => toast.remove());
  const toast = h("div", className, h("span", {}, text), action, closeButton);
  setChildren(getStaticElement("#toasts"), toast);
  return toast;
}
