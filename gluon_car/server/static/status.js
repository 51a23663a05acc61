// Polls /api/status while the tab is visible, and notifies listeners of changes.

import { getJson } from "./api.js";

const ACTIVE_POLL_INTERVAL_MS = 1000;
const IDLE_POLL_INTERVAL_MS = 2500;
const IDLE_STAGES = ["Watching", "Failed", "Off"];

const statusEvents = new EventTarget();
const firstResponse = Promise.withResolvers();
let pollTimer = 0;
let lastRequestId = 0;
let appliedRequestId = 0;

/** @type {LibraryStatus} Undefined until `statusLoaded` resolves. */
export let serverStatus;
/** @type {Error | null} The error of the last status request, if it failed. */
export let statusError = null;
export const statusLoaded = firstResponse.promise;

export const isIndexing = () => !IDLE_STAGES.includes(serverStatus.activity.stage);

/**
 * Call `listener` whenever `serverStatus` or `statusError` changes, until `signal` is aborted.
 * @param {() => unknown} listener
 * @param {AbortSignal} [signal]
 */
export function onStatusChange(listener, signal) {
  statusEvents.addEventListener("change", listener, { signal });
}

/** Fetch the status now and schedule the next poll. */
export async function refreshStatus() {
  const requestId = ++lastRequestId;
  const result = await getJson("/status").catch((error) => error);
  if (requestId < appliedRequestId) return; // responses can arrive out of order
  appliedRequestId = requestId;
  const previousState = JSON.stringify([serverStatus, statusError?.message]);
  statusError = result instanceof Error ? result : null;
  if (!statusError) {
    serverStatus = result;
    firstResponse.resolve(null);
  }
  if (previousState !== JSON.stringify([serverStatus, statusError?.message])) {
    statusEvents.dispatchEvent(new Event("change"));
  }
  clearTimeout(pollTimer);
  if (document.hidden) return;
  const intervalMs = statusError || isIndexing() ? ACTIVE_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS;
  pollTimer = setTimeout(refreshStatus, intervalMs);
}

document.addEventListener("visibilitychange", refreshStatus);
addEventListener("mutation", refreshStatus);
