// The skipped-files page: unreadable files with their errors, and unsupported files by path.

import { buildUrl, getJson } from "../api.js";
import { createStateView } from "../components/state-views.js";
import { createButton, createLinkButton, h, setChildrenPreservingFocus } from "../dom.js";
import { formatCount, formatNumber, formatSentence } from "../format.js";
import { watchData } from "../live-data.js";
import { pushHistoryEntry, setTitle } from "../router.js";

const PAGE_SIZE = 500;

/** @param {import("../router.js").RouteContext} context */
export async function renderSkippedFilesPage({ root, params, signal }) {
  setTitle("Skipped files");
  const view = { extension: params.get("extension"), errorLimit: PAGE_SIZE, pathLimit: PAGE_SIZE };

  /** @param {Partial<typeof view>} changes */
  function updateView(changes) {
    if ("extension" in changes)
      pushHistoryEntry(buildUrl("/skipped", { extension: changes.extension }));
    Object.assign(view, changes);
    return reload();
  }

  /** @param {SkippedFiles["files"]} files */
  function createErrorList(files) {
    if (!files.length) {
      const description = "Every file in a supported format could be read.";
      return createStateView(
        "check",
        "Nothing was skipped",
        description,
        createLinkButton("/", "Go to the library"),
      );
    }
    const rows = files
      .slice(0, view.errorLimit)
      .map(({ name, cause }) =>
        h("div", {}, h("dt", {}, name), h("dd", {}, formatSentence(cause))),
      );
    const showMore = () => updateView({ errorLimit: 2 * view.errorLimit });
    return [
      h("p", "lead", "Fix or replace a file, and it is read again."),
      h("dl", "error-list", rows),
      files.length > rows.length && createShowMoreButton("errors", showMore),
    ];
  }

  /** @param {SkippedFiles["passed_over"]} summary @param {UnsupportedFilePage} page */
  function createUnsupportedSection({ counts, advice }, { total, names }) {
    const chips = Object.entries(counts).map(([extension, count]) => {
      const isActive = extension === view.extension;
      return createButton(
        [extension || "No extension", h("b", {}, formatNumber(count))],
        () => updateView({ extension: isActive ? null : extension, pathLimit: PAGE_SIZE }),
        { class: "chip", "aria-pressed": `${isActive}`, "data-focus-key": `.${extension}` },
      );
    });
    const showMore = () => updateView({ pathLimit: 2 * view.pathLimit });
    return h(
      "section",
      { "aria-label": "Unsupported files" },
      h("h2", "section-heading", "Unsupported files"),
      h("div", "row", chips),
      advice.map((line) => h("p", "small", formatSentence(line))),
      h(
        "ul",
        "path-list",
        names.map((name) => h("li", {}, name)),
      ),
      total > names.length && createShowMoreButton("paths", showMore),
    );
  }

  const reload = await watchData(signal, {
    /** @returns {Promise<[SkippedFiles, UnsupportedFilePage, typeof view]>} */
    load: (requestSignal) =>
      Promise.all([
        getJson("/skipped", {}, requestSignal),
        getJson(
          "/unsupported",
          { extension: view.extension, limit: view.pathLimit },
          requestSignal,
        ),
        view,
      ]),
    render([{ files, passed_over: summary }, page]) {
      const hasUnsupportedFiles = Object.keys(summary.counts).length > 0;
      const count = h("span", "count", formatCount(files.length, "unreadable file"));
      const column = h(
        "div",
        "narrow-column",
        h("div", "toolbar", h("div", "title", h("h1", {}, "Skipped files"), count)),
        (files.length > 0 || !hasUnsupportedFiles) && createErrorList(files),
        hasUnsupportedFiles && createUnsupportedSection(summary, page),
      );
      setChildrenPreservingFocus(root, column);
    },
  });
}

/** @param {string} focusKey @param {() => unknown} onclick */
function createShowMoreButton(focusKey, onclick) {
  return h(
    "div",
    "row centered",
    createButton("Show more", onclick, { "data-focus-key": focusKey }),
  );
}
