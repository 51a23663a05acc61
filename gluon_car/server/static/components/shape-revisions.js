// The shape page's list of revisions, with their dates and links to compare them.

import { buildUrl, getJson } from "../api.js";
import { createLinkButton, h, setChildren, setChildrenPreservingFocus } from "../dom.js";
import { formatDeviation, formatSentence } from "../format.js";
import { watchData } from "../live-data.js";
import { createThumbnail, getShapePageUrl } from "./shape-card.js";

const DATE_FORMAT = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "short" });

/**
 * Create a section that loads itself, and is hidden while the shape has no revisions.
 * @param {() => string} getKey
 * @param {AbortSignal} signal
 */
export function createRevisionsSection(getKey, signal) {
  const list = h("ol", "revisions");
  const heading = h("h2", "section-heading", "Revisions");
  const section = h("section", { "aria-label": "Revisions", hidden: true }, heading, list);
  watchData(signal, {
    load: (requestSignal) => getJson(`/shapes/${getKey()}/revisions`, {}, requestSignal),
    /** @param {ShapeRevisions} result */
    render({ revisions }) {
      const current = revisions.find((revision) => revision.overlap === null);
      section.hidden = !current;
      const rows = current && revisions.map((revision) => createRow(revision, current.shape));
      setChildrenPreservingFocus(list, rows);
    },
    renderError(error) {
      section.hidden = false;
      setChildren(list, h("li", "small", formatSentence(error.message)));
    },
  });
  return section;
}

/**
 * Format `overlap` rounded down, so that 100% means that no difference was sampled.
 * @param {number} overlap
 */
export const formatOverlap = (overlap) => `${Math.floor(100 * overlap)}% of the surface coincides`;

/** @param {ShapeRevision} revision @param {ShapeSummary} current */
function createRow({ shape, modified, overlap, deviation }, current) {
  const date = modified === null ? null : new Date(1000 * modified);
  const difference =
    overlap === null || deviation === null
      ? "This file"
      : `${formatOverlap(overlap)} · deviation ${formatDeviation(deviation, current)}`;
  const compareUrl = buildUrl("/compare", { first: current.key, second: shape.key });
  return h(
    "li",
    { "aria-current": overlap === null && "true" },
    h("span", "tile", createThumbnail(shape)),
    h(
      "div",
      {},
      h("a", { href: getShapePageUrl(shape) }, shape.name),
      date && h("time", { class: "small", datetime: date.toISOString() }, DATE_FORMAT.format(date)),
      h("span", "small", difference),
    ),
    overlap !== null && createLinkButton(compareUrl, "Compare"),
  );
}
