// Keeps a page's data current: it is reloaded whenever the server's state changes.

import { ApiError, createSignalFactory, isAbortError, sleep } from "./api.js";
import { isIndexing, onStatusChange, serverStatus, statusError } from "./status.js";

// During indexing, the state changes constantly. Reloads then take at most 1/5 of the time.
const INDEXING_THROTTLE_FACTOR = 4;

/**
 * @template T
 * @typedef {object} DataSource
 * @property {(signal: AbortSignal) => Promise<T>} load
 * @property {(data: T) => unknown} render called only if the data differs from the last rendered
 * @property {(error: Error) => unknown} [renderError] By default, an error replaces the page.
 */

/**
 * Load and render data now, and again whenever a file, a label or the index changes.
 * Resolves after the first render, to a function that reloads at once. If a reload cannot reach
 * the server, the rendered data stays until the server responds again.
 * @template T
 * @param {AbortSignal} signal stops the updates
 * @param {DataSource<T>} source
 * @returns {Promise<() => Promise<void>>}
 */
export async function watchData(signal, { load, render, renderError }) {
  const createSignal = createSignalFactory(signal);
  /** @type {string | null} The state version at the start of the last load, unless it failed. */
  let loadedVersion = null;
  /** @type {string | null} */
  let renderedJson = null;
  let pendingCount = 0;
  let nextReloadTime = 0;
  let isFirstLoad = true;

  async function reload() {
    const requestSignal = createSignal();
    const startTime = performance.now();
    loadedVersion = serverStatus.state_version;
    pendingCount++;
    try {
      const data = await load(requestSignal);
      requestSignal.throwIfAborted();
      const json = JSON.stringify([data]);
      if (json === renderedJson) return;
      renderedJson = json;
      await render(data);
    } catch (error) {
      if (!requestSignal.aborted && !isAbortError(error)) handleError(/** @type {Error} */ (error));
    } finally {
      const endTime = performance.now();
      nextReloadTime = endTime + INDEXING_THROTTLE_FACTOR * (endTime - startTime);
      pendingCount--;
      if (loadedVersion !== null) reloadIfStale();
    }
  }

  /** @param {Error} error */
  function handleError(error) {
    if (error instanceof ApiError && error.status === null) loadedVersion = null;
    if (loadedVersion === null && !isFirstLoad) return;
    renderedJson = null;
    if (renderError) renderError(error);
    else if (isFirstLoad) throw error;
    else dispatchEvent(new ErrorEvent("routeerror", { error }));
  }

  async function reloadIfStale() {
    const isStale = () => !signal.aborted && loadedVersion !== serverStatus.state_version;
    if (pendingCount || statusError || !isStale()) return;
    if (isIndexing()) await sleep(nextReloadTime - performance.now(), signal);
    if (!pendingCount && isStale()) await reload();
  }

  onStatusChange(reloadIfStale, signal);
  await reload();
  signal.throwIfAborted();
  isFirstLoad = false;
  return reload;
}
