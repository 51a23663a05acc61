// Client-side router. The URL determines the page, so Back, reload and deep links work.

import { isAbortError } from "./api.js";
import { createErrorView, createLoadingView, createStateView } from "./components/state-views.js";
import {
  createLinkButton,
  getFocusKey,
  getStaticElement,
  restoreFocus,
  setChildren,
} from "./dom.js";
import { onStatusChange, serverStatus, statusError } from "./status.js";

/**
 * `signal` is aborted on navigation. Scroll and focus are restored when the handler's promise resolves.
 * @typedef {{root: HTMLElement, params: URLSearchParams, signal: AbortSignal}} RouteContext
 * @typedef {Record<string, (context: RouteContext) => Promise<void>>} RouteTable
 */

const SCROLL_DEBOUNCE_MS = 200;

const root = getStaticElement("#content");
/** @type {RouteTable} */
let routes = {};
let routeController = new AbortController();
let scrollTimer = 0;

/** @param {RouteTable} routeTable handlers, keyed by the first path segment */
export function startRouter(routeTable) {
  routes = routeTable;
  history.scrollRestoration = "manual";
  addEventListener("popstate", () => {
    dispatchEvent(new Event("urlchange"));
    renderRoute();
  });
  addEventListener("routeerror", (event) => renderError(/** @type {ErrorEvent} */ (event).error));
  addEventListener("click", handleLinkClick);
  addEventListener("scroll", () => {
    clearTimeout(scrollTimer);
    scrollTimer = setTimeout(() => updateHistoryState({ scrollY }), SCROLL_DEBOUNCE_MS);
  });
  renderRoute();
}

/** @param {string} url @param {object} state */
export function navigate(url, state = {}) {
  pushHistoryEntry(url, state);
  renderRoute();
}

/**
 * Push `url` without rendering, for a page that updates itself.
 * @param {string} url
 * @param {object} state by default, that of the current entry
 */
export function pushHistoryEntry(url, state = history.state) {
  updateHistoryState({ scrollY, focusKey: getFocusKey(root) });
  history.pushState({ ...state, scrollY: 0, focusKey: null }, "", url);
  dispatchEvent(new Event("urlchange"));
}

/**
 * Merge `values` into the state of the current history entry.
 * @param {object} values
 */
export function updateHistoryState(values) {
  history.replaceState({ ...history.state, ...values }, "");
}

/** @param {string} title */
export function setTitle(title) {
  document.title = `${title} · gluon-car`;
}

/** Abort the previous page's requests and render the page for the current URL. */
export async function renderRoute() {
  clearTimeout(scrollTimer);
  const signal = resetRouteSignal();
  const { scrollY: savedScrollY = 0, focusKey = null } = history.state ?? {};
  const routeName = location.pathname.split("/")[1];
  root.dataset.page = routeName || "library";
  if (document.activeElement !== document.body) root.focus({ preventScroll: true });
  setChildren(root, createLoadingView());
  dispatchEvent(new Event("routechange"));
  try {
    const renderPage = Object.hasOwn(routes, routeName) ? routes[routeName] : renderNotFoundPage;
    await renderPage({ root, params: new URLSearchParams(location.search), signal });
    if (signal.aborted) return;
    scrollTo(0, savedScrollY);
    /** @type {Promise<void>[]} A virtual grid adds the request for its visible cards. */
    const pendingRenders = [];
    dispatchEvent(new CustomEvent("scrollrestored", { detail: pendingRenders }));
    await Promise.all(pendingRenders);
    if ([root, document.body].some((element) => element === document.activeElement)) {
      restoreFocus(root, focusKey);
    }
  } catch (error) {
    if (!signal.aborted && !isAbortError(error)) renderError(error);
  }
}

/** Abort the current page's requests and listeners, and return the signal for the next page. */
function resetRouteSignal() {
  routeController.abort();
  routeController = new AbortController();
  return routeController.signal;
}

/**
 * Replace the page with `error`, and retry when the server's state changes or it responds again.
 * @param {unknown} error
 */
function renderError(error) {
  const signal = resetRouteSignal();
  setChildren(root, createErrorView(error, renderRoute));
  let failedVersion = statusError ? null : serverStatus.state_version;
  onStatusChange(() => {
    if (statusError) failedVersion = null;
    else if (serverStatus.state_version !== failedVersion) renderRoute();
  }, signal);
}

async function renderNotFoundPage() {
  setTitle("No such page");
  const description = "Nothing is at this address. Check it for a typing mistake.";
  const libraryLink = createLinkButton("/", "Go to the library");
  setChildren(root, createStateView("search", "No such page", description, libraryLink));
}

/**
 * Intercept unmodified clicks on links to a known route.
 * @param {MouseEvent} event
 */
function handleLinkClick(event) {
  const link = event.target instanceof Element && event.target.closest("a");
  const hasModifier = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (!link || hasModifier || event.defaultPrevented || link.origin !== location.origin) return;
  if (!Object.hasOwn(routes, link.pathname.split("/")[1])) return;
  event.preventDefault();
  if (link.hash) root.focus();
  else navigate(link.href);
}
