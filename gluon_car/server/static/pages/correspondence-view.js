// A shape's rendered views. Hovering over a region highlights its CAR correspondences.

import { createSvgElement, h, setChildren } from "../dom.js";
import { formatCount } from "../format.js";

/** @type {Record<string, [rowDelta: number, columnDelta: number]>} */
const KEY_BINDINGS = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
};

const LEGEND = {
  selected: "The chosen region",
  "cross-view": "A match in another view",
  "same-view": "A match in the same view",
};

function createLegend() {
  const items = Object.entries(LEGEND).map(([name, text]) =>
    h("li", { "data-region": name }, text),
  );
  return h("ul", "region-legend small", items);
}

/**
 * @param {Classification} result `matches[view][row][column]` lists [view, row, column] regions
 * @param {AbortSignal} signal
 */
export function createCorrespondenceView({ views, matches }, signal) {
  const tiles = views.map((src, i) =>
    h(
      "div",
      "tile",
      h("img", { src, alt: `View ${i + 1}`, draggable: "false" }),
      h("span", { class: "view-number", "aria-hidden": "true" }, `${i + 1}`),
    ),
  );
  const overlay = createSvgElement("svg", { class: "region-overlay", "aria-hidden": "true" });
  const viewGrid = h("div", "views", tiles, overlay);
  const caption = h("p", { class: "small", "aria-live": "polite" });
  const helpText = matches.length
    ? "The model divides each view into square regions, and combines each region with those " +
      "that look most like it. Point at a region, or focus a view and use the arrow keys."
    : "This model has no CAR block, so it matches no regions.";
  const element = h(
    "section",
    { "aria-label": "Views" },
    h("p", "lead", helpText),
    viewGrid,
    matches.length > 0 && createLegend(),
    caption,
  );
  if (!matches.length) return element;

  const gridSize = matches[0].length;
  /** @param {number} coordinate */
  const clampToGrid = (coordinate) => Math.min(Math.max(Math.floor(coordinate), 0), gridSize - 1);
  let selectedRegion = [0, clampToGrid(gridSize / 2), clampToGrid(gridSize / 2)];

  /**
   * Return the attributes of the region's SVG rect.
   * @param {number[]} region
   */
  function getRegionRect([view, row, column]) {
    const { offsetLeft, offsetTop, offsetWidth } = tiles[view];
    const width = offsetWidth / gridSize;
    return {
      x: offsetLeft + column * width,
      y: offsetTop + row * width,
      width,
      height: width,
      rx: 3,
    };
  }

  function renderOverlay() {
    const [view, row, column] = selectedRegion;
    const matchedRegions = matches[view][row][column];
    const crossViewRegions = matchedRegions.filter(([matchedView]) => matchedView !== view);
    const sourceRect = getRegionRect(selectedRegion);
    const halfWidth = sourceRect.width / 2;
    /** @param {{x: number, y: number}} rect */
    const formatCenter = ({ x, y }) => `${x + halfWidth} ${y + halfWidth}`;
    const lines = crossViewRegions
      .map(getRegionRect)
      .map((rect) =>
        createSvgElement("path", { d: `M${formatCenter(sourceRect)}L${formatCenter(rect)}` }),
      );
    const rects = matchedRegions.map((region) => {
      const className = region[0] === view ? "same-view" : "cross-view";
      return createSvgElement("rect", { ...getRegionRect(region), class: className });
    });
    setChildren(
      overlay,
      lines,
      rects,
      createSvgElement("rect", { ...sourceRect, class: "selected" }),
    );
    const viewNumbers = [...new Set(crossViewRegions.map(([matchedView]) => matchedView + 1))];
    viewNumbers.sort((a, b) => a - b);
    const crossViewCount = crossViewRegions.length;
    caption.textContent =
      `View ${view + 1}, row ${row + 1}, column ${column + 1} is matched with ` +
      `${formatCount(matchedRegions.length - crossViewCount, "region")} of its own view` +
      (crossViewCount ? `, and with ${crossViewCount} in views ${viewNumbers.join(", ")}.` : ".");
  }

  /** @param {number} view @param {number} row @param {number} column */
  function selectRegion(view, row, column) {
    const region = [view, clampToGrid(row), clampToGrid(column)];
    if (`${region}` === `${selectedRegion}`) return;
    selectedRegion = region;
    renderOverlay();
  }

  for (const [view, tile] of tiles.entries()) {
    /** @param {PointerEvent} event */
    const handlePointer = ({ clientX, clientY }) => {
      const { left, top, width } = tile.getBoundingClientRect();
      const regionWidth = width / gridSize;
      selectRegion(view, (clientY - top) / regionWidth, (clientX - left) / regionWidth);
    };
    tile.tabIndex = 0;
    tile.addEventListener("pointermove", handlePointer);
    tile.addEventListener("pointerdown", handlePointer);
    tile.addEventListener("focus", () => selectRegion(view, selectedRegion[1], selectedRegion[2]));
    tile.addEventListener("keydown", (event) => {
      const delta = KEY_BINDINGS[event.key];
      if (!delta || event.altKey) return;
      event.preventDefault();
      selectRegion(view, selectedRegion[1] + delta[0], selectedRegion[2] + delta[1]);
    });
  }
  const resizeObserver = new ResizeObserver(renderOverlay);
  resizeObserver.observe(viewGrid);
  signal.addEventListener("abort", () => resizeObserver.disconnect());
  return element;
}
