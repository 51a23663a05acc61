// A change to the annotations, confirmed by a toast whose Undo button reverts that same change.

import { fetchApi, sendJson } from "../api.js";
import { createButton } from "../dom.js";
import { showToast } from "./toast.js";

/**
 * Send `body` as JSON to a route that sets the Undo-Id header, and show `toastText`.
 * @param {string} toastText
 * @param {string} method
 * @param {string} path
 * @param {object} body
 * @param {import("../api.js").QueryParams} params
 */
export async function sendUndoableChange(toastText, method, path, body, params = {}) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetchApi(path, params, { method, headers, body: JSON.stringify(body) });
  showUndoToast(toastText, Number(response.headers.get("Undo-Id")));
}

/** @param {string} text @param {number | null} id the undo step; 0 or null if nothing changed */
export function showUndoToast(text, id) {
  dispatchEvent(new Event("mutation"));
  const undo = async () => showToast(`Undid: ${(await sendJson("POST", "/undo", { id })).name}`);
  showToast(text, id ? createButton("Undo", undo) : undefined);
}
