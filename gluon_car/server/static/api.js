// HTTP client for /api. A failed request throws an ApiError, whose message can be displayed.

/** @typedef {Record<string, string | number | boolean | null | undefined>} QueryParams */

export class ApiError extends Error {
  /** @param {string} message @param {number | null} status null if there was no response */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * Return `path` with a query string, omitting null and undefined parameters.
 * @param {string} path
 * @param {QueryParams} params
 */
export function buildUrl(path, params = {}) {
  const entries = Object.entries(params)
    .filter(([, value]) => value !== null && value !== undefined)
    .map(([name, value]) => [name, `${value}`]);
  const queryString = new URLSearchParams(entries).toString();
  return queryString ? `${path}?${queryString}` : path;
}

/**
 * Fetch `path` under /api. Throws on a network error or a non-2xx status.
 * @param {string} path
 * @param {QueryParams} params
 * @param {RequestInit} options
 */
export async function fetchApi(path, params, options) {
  const response = await fetch(buildUrl(`/api${path}`, params), options).catch((error) => {
    if (options.signal?.aborted) throw error;
    const message = "the server is not responding; check that it is still running";
    throw new ApiError(message, null);
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  const message = detail ?? `the server returned ${response.status} ${response.statusText}`;
  throw new ApiError(message, response.status);
}

/** @param {string} path @param {QueryParams} params @param {AbortSignal} [signal] */
export async function getJson(path, params = {}, signal = undefined) {
  return (await fetchApi(path, params, { signal })).json();
}

/**
 * Send `body` as JSON and return the parsed response, or null for status 204.
 * On success, it dispatches a "mutation" event, which refreshes the status and so the page.
 * @param {string} method
 * @param {string} path
 * @param {object} body
 * @param {QueryParams} params
 */
export async function sendJson(method, path, body = {}, params = {}) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetchApi(path, params, { method, headers, body: JSON.stringify(body) });
  dispatchEvent(new Event("mutation"));
  return response.status === 204 ? null : response.json();
}

/**
 * POST `file` as the request body and return the parsed response.
 * @param {string} path
 * @param {File} file
 * @param {QueryParams} params
 * @param {AbortSignal} signal
 */
export async function uploadFile(path, file, params, signal) {
  const options = { method: "POST", body: file, signal };
  return (await fetchApi(path, { name: file.name, ...params }, options)).json();
}

/** @param {ShapeSummary} shape @param {"thumbnail" | "download"} resource */
export const getShapeResourceUrl = (shape, resource) => `/api/shapes/${shape.key}/${resource}`;

/**
 * Wait for `durationMs`, then reject if `signal` has been aborted.
 * @param {number} durationMs
 * @param {AbortSignal} signal
 */
export async function sleep(durationMs, signal) {
  await new Promise((resolve) => setTimeout(resolve, durationMs));
  signal.throwIfAborted();
}

/**
 * Return a function that aborts the previous request's signal and returns a new one.
 * @param {AbortSignal} parentSignal aborts every signal returned
 */
export function createSignalFactory(parentSignal) {
  let controller = new AbortController();
  return () => {
    controller.abort();
    controller = new AbortController();
    return AbortSignal.any([parentSignal, controller.signal]);
  };
}

/** @param {unknown} error */
export const isAbortError = (error) => error instanceof DOMException && error.name === "AbortError";
