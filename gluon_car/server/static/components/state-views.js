// Empty, loading and error states, and inline notices.

import { createButton, createIcon, createLinkButton, h } from "../dom.js";
import { formatSentence } from "../format.js";

/** @import {Child} from "../dom.js" */

/**
 * Create a centered message that replaces a page's content.
 * @param {string} iconId
 * @param {string} title
 * @param {string} description
 * @param {Child[]} actions
 */
export function createStateView(iconId, title, description, ...actions) {
  const content = [createIcon(iconId), h("h2", {}, title), h("p", {}, description)];
  return h("div", "state-view", content, h("div", "row", actions));
}

export function createLoadingView(text = "Loading…") {
  const attributes = { class: "state-view loading", role: "status" };
  return h("div", attributes, h("span", "spinner"), h("p", {}, text));
}

/** @param {unknown} error @param {() => unknown} onRetry @param {Child[]} actions */
export function createErrorView(error, onRetry, ...actions) {
  const message = formatSentence(/** @type {Error} */ (error).message);
  const view = createStateView(
    "warning",
    "That did not work",
    message,
    ...actions,
    createButton("Try again", onRetry),
    !actions.length && createLinkButton("/", "Go to the library"),
  );
  view.role = "alert";
  return view;
}

/** @param {Child[]} content */
export const createNotice = (...content) => h("div", "notice", h("p", {}, content));
