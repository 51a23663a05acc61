// The search page: nearest neighbors of a text query, an uploaded file or an indexed shape.

import { buildUrl, getJson } from "../api.js";
import { createFilePickerButton, fetchFileResult } from "../components/file-input.js";
import { ShapeSelection } from "../components/selection.js";
import {
  createCardList,
  createThumbnail,
  getShapePageUrl,
  groupByStack,
} from "../components/shape-card.js";
import {
  createErrorView,
  createLoadingView,
  createNotice,
  createStateView,
} from "../components/state-views.js";
import { createButton, h, setChildren, setChildrenPreservingFocus } from "../dom.js";
import { formatCount, getBasename } from "../format.js";
import { watchData } from "../live-data.js";
import { pushHistoryEntry, renderRoute, setTitle, updateHistoryState } from "../router.js";
import { isIndexing, serverStatus } from "../status.js";
import { createFilterPanel } from "./library-filters.js";

/** @import {Filters} from "./library-filters.js" */

const INITIAL_RESULT_COUNT = 96;
const MAX_RESULT_COUNT = 1000;
const FILTER_NAMES = ["folder", "format", "label", "smallest", "largest"];
const SIZE_TOLERANCE = "0.2";

/** @param {import("../router.js").RouteContext} context */
export async function renderSearchPage({ root, params, signal }) {
  const [text, like, file] = ["text", "like", "file"].map((name) => params.get(name));
  setTitle(text ?? file ?? "Search");
  if (!(text || like || file)) {
    setChildren(root, createDropZone());
    return;
  }
  /** @type {Filters} */
  const filters = Object.fromEntries(FILTER_NAMES.map((name) => [name, params.get(name)]));
  let sizeTolerance = params.get("size_within");
  const getTop = () => history.state?.top ?? INITIAL_RESULT_COUNT;
  const results = h("div", {}, createLoadingView("Searching…"));
  const heading = h("div", "title", h("h1", {}, text ? `“${text}”` : file && `Like ${file}`));
  const selection = new ShapeSelection(signal);
  const filterPanel = createFilterPanel(filters, updateFilters, signal);
  const controls = h("div", "row", filterPanel.toggle, like && createSizeSwitch());
  const toolbar = h("div", "toolbar", heading, controls);
  const content = h("section", {}, filterPanel.chips, results);
  const layout = h("div", "sidebar-layout", toolbar, filterPanel.sidebar, content);
  setChildren(root, layout, selection.toolbar);

  /** @param {Filters} changes */
  async function updateFilters(changes) {
    const query = { text, like, file, size_within: sizeTolerance };
    const url = buildUrl("/search", { ...query, ...Object.assign(filters, changes) });
    pushHistoryEntry(url, { fileId: history.state?.fileId });
    await Promise.all([filterPanel.reload(), (await resultsLoaded)()]);
  }

  function createSizeSwitch() {
    const onchange = () => {
      sizeTolerance = sizeTolerance ? null : SIZE_TOLERANCE;
      return updateFilters({});
    };
    const checkbox = h("input", { type: "checkbox", checked: sizeTolerance !== null, onchange });
    return h("label", "switch", checkbox, "Size within 20%");
  }

  /** @param {AbortSignal} requestSignal */
  async function loadResults(requestSignal) {
    const query = { ...filters, top: getTop(), size_within: sizeTolerance, cards: true };
    /** @type {[SearchResponse | undefined, ShapeDetails | null]} */
    const [result, details] = await Promise.all([
      file
        ? fetchFileResult("/search", query, requestSignal)
        : getJson("/search", { text, like, ...query }, requestSignal),
      like ? getJson(`/shapes/${like}`, {}, requestSignal) : null,
    ]);
    const indexedCount = isIndexing() ? serverStatus.shapes : null;
    return { result, queryShape: details?.shape, indexedCount, top: query.top };
  }

  /** @param {Awaited<ReturnType<typeof loadResults>>} data */
  function renderResults({ result, queryShape, indexedCount, top }) {
    if (!result) {
      setChildren(results, createMissingFileView());
      return;
    }
    if (queryShape) {
      const name = getBasename(queryShape.name);
      const title = h("h1", {}, "Like ", h("a", { href: getShapePageUrl(queryShape) }, name));
      setTitle(`Like ${name}`);
      setChildrenPreservingFocus(heading, h("span", "tile", createThumbnail(queryShape)), title);
    } else if (result.picture && !heading.querySelector("img")) {
      heading.prepend(h("span", "tile", h("img", { src: result.picture, alt: "" })));
    }
    const loadMore = async () => {
      updateHistoryState({ top: Math.min(2 * top, MAX_RESULT_COUNT) });
      await (await resultsLoaded)();
    };
    setChildrenPreservingFocus(
      results,
      indexedCount !== null &&
        createNotice(`Searched the ${formatCount(indexedCount, "shape")} indexed so far.`),
      result.cards.length ? createResultList(result, selection, !!text) : createEmptyView(),
      result.cards.length === top &&
        top < MAX_RESULT_COUNT &&
        h("div", "row centered", createButton("Show more", loadMore)),
    );
  }

  const resultsLoaded = watchData(signal, {
    load: loadResults,
    render: renderResults,
    renderError(error) {
      const actions = file ? [createFilePickerButton("/search", "Choose another")] : [];
      setChildren(results, createErrorView(error, renderRoute, ...actions));
    },
  });
  await Promise.all([resultsLoaded, filterPanel.loaded]);
}

/**
 * Create the cards, with a divider after the close matches.
 * @param {SearchResponse} result
 * @param {ShapeSelection} selection
 * @param {boolean} isTextQuery
 */
function createResultList({ cards, matches, close_count: closeCount }, selection, isTextQuery) {
  const matchesByShape = new Map(cards.map((shape, index) => [shape, matches[index]]));
  /** @param {ShapeSummary} shape */
  function getNote(shape) {
    const { matched = [], object } = matchesByShape.get(shape) ?? {};
    if (object !== undefined) return `Contains ${object}`;
    return isTextQuery && `By ${matched.join(", ")}`;
  }
  const list = createCardList(cards, selection, { stacked: true, getNote });
  if (!closeCount) return [createNotice("Nothing here is close. These are the nearest."), list];
  const firstDistantCard = list.children[groupByStack(cards.slice(0, closeCount)).length];
  firstDistantCard?.before(h("h2", "list-divider", "Less similar"));
  return list;
}

function createEmptyView() {
  const description = isIndexing()
    ? "The first shapes are still being indexed."
    : "No other shape of the library fits. Loosen the search, or add shapes to the folder.";
  const hint = serverStatus.reads_words ? "" : " This index matches text by names and labels only.";
  return createStateView("search", "No shapes found", description + hint);
}

function createMissingFileView() {
  const description = "This browser no longer has the file. Choose it again, or drop it here.";
  const pickerButton = createFilePickerButton("/search");
  return createStateView("upload", "That file is not here", description, pickerButton);
}

function createDropZone() {
  const description =
    "Type its name, or what it is, in the box above, such as “office chair”. " +
    "Or drop or paste a mesh, a scan or a picture anywhere on this page.";
  const pickerButton = createFilePickerButton("/search");
  const view = createStateView("search", "Find a shape", description, pickerButton);
  return h("div", "drop-zone", view);
}
