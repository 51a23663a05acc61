// Shape cards: a thumbnail with the file name, size, label and actions.

import { buildUrl, getShapeResourceUrl } from "../api.js";
import { createIcon, h } from "../dom.js";
import { formatCount, formatExtents, formatLabel, getBasename, getDirname } from "../format.js";

/**
 * @import {ShapeSelection} from "./selection.js"
 * @import {Child} from "../dom.js"
 */

/** @param {ShapeSummary} shape */
export function createThumbnail(shape) {
  return h("img", { src: getShapeResourceUrl(shape, "thumbnail"), alt: "", draggable: "false" });
}

/** @param {ShapeSummary} shape */
export const getShapePageUrl = (shape) => `/shape/${shape.key}`;

/**
 * @param {ShapeSummary} shape
 * @param {{checkbox?: Child, note?: Child, stacked?: boolean}} options With `stacked`, the card
 *   stands for all the files of its asset, and links to them.
 */
export function createShapeCard(shape, { checkbox, note, stacked = false } = {}) {
  const basename = getBasename(shape.name);
  const extents = formatExtents(shape);
  const isStack = stacked && shape.stack_size > 1;
  const similarLinkAttributes = {
    class: "similar-link",
    href: buildUrl("/search", { like: shape.key }),
    title: "More like this",
    "aria-label": `More like ${basename}`,
  };
  const fileCount = formatCount(shape.stack_size, "file");
  const stackLinkAttributes = {
    class: "stack-link",
    href: buildUrl("/", { stack: shape.key }),
    title: "Show its other formats and copies",
    "aria-label": `Show the ${fileCount} of ${basename}`,
  };
  return h(
    "article",
    ["card", isStack && "stack", shape.missing && "missing"].filter(Boolean).join(" "),
    h(
      "a",
      { class: "card-link", href: getShapePageUrl(shape), title: `${shape.name}\n${extents}` },
      h("span", "tile", createThumbnail(shape)),
      h("span", "name", basename),
      h("span", "caption extents", extents),
      h("span", "caption directory", getDirname(shape.name)),
    ),
    note && h("span", "caption note", note),
    checkbox,
    h("a", similarLinkAttributes, createIcon("search")),
    h(
      "div",
      "badges",
      shape.missing && h("span", "missing-badge", "Missing"),
      shape.label !== null && h("span", "tag", formatLabel(shape.label)),
      isStack && h("a", stackLinkAttributes, createIcon("copy"), `${shape.stack_size}`),
    ),
  );
}

/**
 * Group `shapes` by asset, in the order of each asset's first file.
 * @param {ShapeSummary[]} shapes
 */
export const groupByStack = (shapes) => [
  ...Map.groupBy(shapes, (shape) => shape.stack ?? shape.key).values(),
];

/**
 * @param {ShapeSummary[]} shapes
 * @param {ShapeSelection} [selection] adds checkboxes if given
 * @param {{stacked?: boolean, maxCount?: number, getNote?: (shape: ShapeSummary) => Child}} options
 *   `stacked` shows only the first file of each asset. `maxCount` limits the cards.
 */
export function createCardList(shapes, selection, { stacked = false, maxCount, getNote } = {}) {
  const stacks = (stacked ? groupByStack(shapes) : shapes.map((shape) => [shape])).slice(
    0,
    maxCount,
  );
  const keysByCard = stacks.map((stack) => stack.map(({ key }) => key));
  if (selection) {
    selection.cardSource = { listKeys: (start, end) => keysByCard.slice(start, end).flat() };
  }
  const cards = stacks.map(([shape], index) => {
    const checkbox = selection?.createCheckbox(shape, index, keysByCard[index]);
    return createShapeCard(shape, { checkbox, note: getNote?.(shape), stacked });
  });
  return h("div", "card-list", cards);
}
