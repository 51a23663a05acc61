// The library page: every shape in a virtualized grid, with filters.

import { buildUrl, getJson } from "../api.js";
import { ShapeSelection } from "../components/selection.js";
import { createShapeCard } from "../components/shape-card.js";
import { createLoadingView, createStateView } from "../components/state-views.js";
import { VirtualGrid } from "../components/virtual-grid.js";
import {
  createButton,
  createIcon,
  createLinkButton,
  h,
  setChildren,
  setChildrenPreservingFocus,
} from "../dom.js";
import { formatCount, getBasename } from "../format.js";
import { watchData } from "../live-data.js";
import { pushHistoryEntry, setTitle } from "../router.js";
import { isIndexing, onStatusChange, serverStatus } from "../status.js";
import { createFilterPanel, createSortOrderSelect, FILTER_NAMES } from "./library-filters.js";

/** @import {Filters} from "./library-filters.js" */

// During indexing, a grid with at least this many cards shows new shapes only on request, so that
// cards do not move under the pointer.
const AUTO_REFRESH_LIMIT = 100;

/** @param {import("../router.js").RouteContext} context */
export async function renderLibraryPage({ root, params, signal }) {
  /** @type {Filters} */
  const filters = Object.fromEntries(FILTER_NAMES.map((name) => [name, params.get(name)]));
  const getQuery = () => ({ ...filters, stacked: filters.stack === null });
  const titleElement = h("h1");
  const countElement = h("span", "count");
  const statusLinks = h("span", "row");
  const emptyViewSlot = h("div");
  const selection = new ShapeSelection(signal);
  /** @type {number | null} The library's size at the last reload. Null forces the next reload. */
  let loadedShapeCount = null;
  let isEmpty = false;
  let renderedEmptyView = "";

  selection.cardSource = {
    listKeys: (offset, end) =>
      getJson("/keys", { ...getQuery(), offset, limit: end && end - offset }, signal),
  };
  const grid = new VirtualGrid(
    {
      fetchPage: (offset, limit, requestSignal) =>
        getJson("/shapes", { ...getQuery(), offset, limit }, requestSignal),
      createCell: ({ shape, keys }, index) =>
        createShapeCard(shape, {
          checkbox: selection.createCheckbox(shape, index, keys),
          stacked: getQuery().stacked,
        }),
      onReload({ files: fileCount }) {
        countElement.textContent = formatCount(fileCount, "shape");
        isEmpty = !fileCount;
      },
    },
    signal,
  );

  const countNewShapes = () => serverStatus.shapes - (loadedShapeCount ?? serverStatus.shapes);

  async function loadGrid() {
    if (isIndexing() && grid.totalCount >= AUTO_REFRESH_LIMIT && countNewShapes() > 0) return;
    loadedShapeCount = serverStatus.shapes;
    await grid.reload();
    const title = getBasename(filters.folder || serverStatus.library.replaceAll("\\", "/"));
    setTitle(title);
    titleElement.textContent = title;
    renderStatus();
  }

  function renderStatus() {
    const isPaused = grid.totalCount >= AUTO_REFRESH_LIMIT && countNewShapes() > 0;
    const refreshText = `Show ${formatCount(countNewShapes(), "new shape")}`;
    const refreshAttributes = { class: "chip", "data-focus-key": "refresh" };
    setChildrenPreservingFocus(
      statusLinks,
      createSkippedLink(),
      isPaused && createButton(refreshText, forceReload, refreshAttributes),
    );
    const emptyView = isEmpty && createEmptyView();
    const emptyViewHtml = emptyView ? emptyView.outerHTML : "";
    if (emptyViewHtml !== renderedEmptyView) setChildren(emptyViewSlot, emptyView);
    renderedEmptyView = emptyViewHtml;
    layout.classList.toggle("empty-library", !serverStatus.shapes);
  }

  function forceReload() {
    loadedShapeCount = null;
    return reloadGrid();
  }

  /** @param {Filters} changes */
  async function updateFilters(changes) {
    pushHistoryEntry(buildUrl("/", Object.assign(filters, changes)));
    selection.anchorIndex = null;
    if (!filterPanel.isInline()) scrollTo(0, 0);
    await Promise.all([filterPanel.reload(), forceReload()]);
  }

  const filterPanel = createFilterPanel(filters, updateFilters, signal);
  const controls = h(
    "div",
    "row",
    filterPanel.toggle,
    createSortOrderSelect(filters, updateFilters),
  );
  const toolbar = h(
    "div",
    "toolbar",
    h("div", "title", titleElement, countElement, statusLinks),
    controls,
  );
  const content = h("section", {}, filterPanel.chips, emptyViewSlot, grid.element);
  const layout = h("div", "sidebar-layout", toolbar, filterPanel.sidebar, content);
  filterPanel.toggle.addEventListener("click", () => grid.render());
  const [reloadGrid] = await Promise.all([
    watchData(signal, { load: loadGrid, render: () => {} }),
    filterPanel.loaded,
  ]);
  onStatusChange(renderStatus, signal);
  addEventListener("mutation", forceReload, { signal });
  setChildren(root, layout, selection.toolbar);
  grid.render();
}

function createSkippedLink() {
  const { skipped, unsupported } = serverStatus;
  const phrases = [
    skipped > 0 && `${formatCount(skipped, "file")} skipped`,
    unsupported > 0 && formatCount(unsupported, "unsupported file"),
  ].filter(Boolean);
  const attributes = { class: skipped ? "chip warning" : "chip neutral", href: "/skipped" };
  return (
    phrases.length > 0 &&
    h("a", attributes, skipped > 0 && createIcon("warning"), phrases.join(" · "))
  );
}

function createEmptyView() {
  const { shapes, skipped, unsupported, library, activity } = serverStatus;
  if (shapes) {
    return createStateView(
      "filter",
      "No shape passes these filters",
      "Loosen one, or clear them all.",
      createLinkButton("/", "Clear the filters"),
    );
  }
  if (activity.stage === "Preparing") {
    return createLoadingView(
      "Getting the encoders ready. The first time, that takes a download of 815 MB.",
    );
  }
  if (isIndexing()) {
    return createLoadingView("Reading the folder. Shapes appear here as they are indexed.");
  }
  const description =
    activity.stage === "Off"
      ? "The index has no shapes, and this server was started without updates."
      : `Put meshes or scans in ${library}. They will appear here by themselves.`;
  const skippedLink =
    skipped + unsupported > 0 && createLinkButton("/skipped", "See the skipped files");
  return createStateView("folder", "Welcome to your library", description, skippedLink);
}
