// The shape page: a 3D viewer, metadata, nearest neighbors and duplicates.

import { buildUrl, getJson, getShapeResourceUrl, sleep } from "../api.js";
import { createCategoryInput, saveLabel } from "../components/selection.js";
import { createCardList } from "../components/shape-card.js";
import { createRevisionsSection } from "../components/shape-revisions.js";
import { ShapeViewer } from "../components/shape-viewer.js";
import { createNotice } from "../components/state-views.js";
import {
  createForm,
  createIcon,
  createIconButton,
  createLinkButton,
  getFocusKey,
  h,
  restoreFocus,
  setChildren,
  setChildrenPreservingFocus,
} from "../dom.js";
import {
  formatBytes,
  formatCount,
  formatExtents,
  formatGeometrySummary,
  formatLabel,
  formatSentence,
  getBasename,
  getDirname,
} from "../format.js";
import { watchData } from "../live-data.js";
import { setTitle } from "../router.js";

/** @import {Child} from "../dom.js" */

const NEIGHBOR_COUNT = 12;
const NEIGHBOR_REQUEST_COUNT = 60; // several files can stack into one card
const MAX_LISTED_DEPENDENCIES = 4;
const MIN_POLL_INTERVAL_MS = 300;
const MAX_POLL_INTERVAL_MS = 3000;

/** @param {import("../router.js").RouteContext} context */
export async function renderShapePage({ root, signal }) {
  const getKey = () => location.pathname.split("/")[2];
  const viewer = new ShapeViewer(signal);
  const labelEditor = createLabelEditor(getKey);
  const dependencyNote = h("span", "small");
  const detailsPanel = h("div", "shape-details");
  const searchLink = h("a", {}, "Show more");
  let displayedVersion = "";
  await watchData(signal, {
    load: (requestSignal) => getJson(`/shapes/${getKey()}`, {}, requestSignal),
    /** @param {ShapeDetails} details */
    render(details) {
      const { shape } = details;
      const focusKey = getFocusKey(detailsPanel);
      history.replaceState(history.state, "", `/shape/${shape.key}`); // a key changes with its file
      setTitle(getBasename(shape.name));
      searchLink.href = buildUrl("/search", { like: shape.key });
      labelEditor.render(shape.label);
      setChildren(detailsPanel, createDetails(details, labelEditor.element, dependencyNote));
      restoreFocus(detailsPanel, focusKey);
      const version = `${shape.key} ${details.bytes}`;
      if (version !== displayedVersion) viewer.showShape(shape);
      displayedVersion = version;
    },
  });
  const duplicateList = h("div", {}, h("p", "small", "Looking for copies…"));
  const neighborList = h("div");
  const neighborHeading = h("h2", "section-heading", "Nearest shapes", searchLink);
  setChildren(
    root,
    h("div", "viewer-layout", viewer.element, detailsPanel),
    createRevisionsSection(getKey, signal),
    h("section", { "aria-label": "Nearest" }, neighborHeading, neighborList),
    h("section", { "aria-label": "Copies" }, h("h2", "section-heading", "Copies"), duplicateList),
  );
  watchDependencies(dependencyNote, getKey, signal);
  await Promise.all([
    watchDuplicates(duplicateList, getKey, signal),
    watchNeighbors(neighborList, getKey, signal),
  ]);
}

/** @param {Element} container @param {string} text */
const renderText = (container, text) => setChildren(container, h("p", "small", text));

/** @param {Element} container @param {() => string} getKey @param {AbortSignal} signal */
function watchNeighbors(container, getKey, signal) {
  return watchData(signal, {
    async load(requestSignal) {
      /** @type {ShapeDetails} */
      const { searchable, shape } = await getJson(`/shapes/${getKey()}`, {}, requestSignal);
      if (!searchable) return null;
      const params = { like: getKey(), top: NEIGHBOR_REQUEST_COUNT, cards: true };
      /** @type {SearchResponse} */
      const { cards } = await getJson("/search", params, requestSignal);
      return cards.filter(({ stack }) => stack === null || stack !== shape.stack);
    },
    render(shapes) {
      if (!shapes) return renderText(container, "They appear here once this shape is indexed.");
      if (!shapes.length) return renderText(container, "There is no other shape yet.");
      const options = { stacked: true, maxCount: NEIGHBOR_COUNT };
      return setChildrenPreservingFocus(container, createCardList(shapes, undefined, options));
    },
    renderError: (error) => renderText(container, formatSentence(error.message)),
  });
}

/**
 * Render the shape's duplicates, polling with exponential backoff while detection runs.
 * @param {Element} container
 * @param {() => string} getKey
 * @param {AbortSignal} signal
 */
async function watchDuplicates(container, getKey, signal) {
  let intervalMs = MIN_POLL_INTERVAL_MS;
  const reload = await watchData(signal, {
    async load(requestSignal) {
      /** @type {ShapeDuplicates} */
      const result = await getJson(`/shapes/${getKey()}/copies`, {}, requestSignal);
      intervalMs = result.working
        ? Math.min(2 * intervalMs, MAX_POLL_INTERVAL_MS)
        : MIN_POLL_INTERVAL_MS;
      if (result.working) sleep(intervalMs, requestSignal).then(() => reload());
      return result;
    },
    render({ working: isRunning, shapes }) {
      if (shapes.length) setChildrenPreservingFocus(container, createCardList(shapes));
      else
        renderText(
          container,
          isRunning ? "Looking for copies…" : "No other file holds this shape.",
        );
    },
    renderError: (error) => renderText(container, formatSentence(error.message)),
  });
}

/** @param {Element} note @param {() => string} getKey @param {AbortSignal} signal */
function watchDependencies(note, getKey, signal) {
  return watchData(signal, {
    load: (requestSignal) => getJson(`/shapes/${getKey()}/dependencies`, {}, requestSignal),
    /** @param {ShapeDependencies} dependencies */
    render({ included, excluded }) {
      const names = included.slice(0, MAX_LISTED_DEPENDENCIES);
      if (included.length > names.length) names.push(`${included.length - names.length} more`);
      setChildren(
        note,
        included.length > 0 &&
          `Downloads as a zip, with ${new Intl.ListFormat("en").format(names)}. `,
        excluded > 0 &&
          `The download omits ${formatCount(excluded, "file")} that it needs: hidden, or outside the library.`,
      );
    },
    renderError: () => setChildren(note),
  });
}

/** @param {ShapeDetails} details @param {Element} labelEditor @param {Element} dependencyNote */
function createDetails({ shape, path, bytes: byteCount }, labelEditor, dependencyNote) {
  const directory = getDirname(shape.name);
  /** @param {string} term @param {Child[]} value */
  const createRow = (term, ...value) => h("div", {}, h("dt", {}, term), h("dd", {}, value));
  /** @param {string} href @param {string} iconId @param {string} text */
  const createAction = (href, iconId, text) => createLinkButton(href, createIcon(iconId), text);
  const downloadLink = createAction(getShapeResourceUrl(shape, "download"), "download", "Download");
  downloadLink.classList.add("primary");
  downloadLink.download = "";
  const breadcrumbAttributes = { class: "breadcrumb", href: buildUrl("/", { folder: directory }) };
  const sizeNote = `Along X, Y and Z.${shape.unit ? "" : " The file states no unit."}`;
  const pathSegments = path.split(/(?<=[/\\])/).flatMap((segment) => [segment, h("wbr")]);
  const stackUrl = buildUrl("/", { stack: shape.key });
  const unavailableText = shape.missing
    ? "This file is missing. Check that its drive is connected."
    : "This file was removed or changed since it was indexed.";
  return [
    directory && h("a", breadcrumbAttributes, createIcon("folder"), directory),
    h("h1", {}, getBasename(shape.name)),
    byteCount === null && createNotice(unavailableText),
    h(
      "dl",
      {},
      createRow("Size", formatExtents(shape, { precise: true }), h("span", "small", sizeNote)),
      createRow(
        "File",
        formatGeometrySummary(shape),
        byteCount !== null && ` · ${formatBytes(byteCount)}`,
        dependencyNote,
      ),
      shape.stack_size > 1 &&
        createRow(
          "Asset",
          h(
            "a",
            { href: stackUrl },
            `${formatCount(shape.stack_size, "file")}, with its other formats and copies`,
          ),
        ),
      createRow("Path", h("code", {}, pathSegments)),
      createRow("Label", labelEditor),
    ),
    h(
      "div",
      "row",
      byteCount !== null && downloadLink,
      createAction(buildUrl("/search", { like: shape.key }), "search", "More like this"),
      byteCount !== null &&
        createAction(buildUrl("/classify", { key: shape.key }), "cube", "Classify"),
      byteCount !== null &&
        createLinkButton(buildUrl("/compare", { first: shape.key }), "Compare with…"),
    ),
  ];
}

/**
 * Create the label's form. Its input is never recreated, so a reload cannot erase typed text.
 * @param {() => string} getKey
 */
function createLabelEditor(getKey) {
  const element = h("div");
  const { input, datalist } = createCategoryInput("Category, old or new");
  input.dataset.focusKey = "label";
  async function submitLabel() {
    await saveLabel([getKey()], input.value);
    input.value = "";
  }
  const form = createForm("inline", submitLabel, input, datalist, h("button", "button", "Label"));
  /** @param {string | null} label */
  function render(label) {
    if (label === null) {
      if (!form.isConnected) setChildren(element, form);
      return;
    }
    const attributes = { class: "chip", href: buildUrl("/", { label }), "data-focus-key": "label" };
    const removeButton = createIconButton("close", "Remove the label", () =>
      saveLabel([getKey()], null),
    );
    setChildren(element, h("div", "row", h("a", attributes, formatLabel(label)), removeButton));
  }
  return { element, render };
}
