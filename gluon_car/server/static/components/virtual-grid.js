// A virtualized, paginated grid: only rows in or near the viewport are in the DOM.

import { createSignalFactory } from "../api.js";
import { h } from "../dom.js";

const PAGE_SIZE = 120;
const MAX_CACHED_PAGES = 20;
const OVERSCAN_ROWS = 2;
// Browsers limit element height. A taller grid is clamped to this, and scroll offsets are scaled.
const MAX_HEIGHT_PX = 8e6;
// Dragging the scroll bar must not fetch every page that it passes.
const FETCH_DEBOUNCE_MS = 50;

/**
 * @typedef {{shape: ShapeSummary, keys: string[]}} GridItem `keys` are of its stack's files
 *
 * @typedef {object} GridDataSource
 * @property {(offset: number, limit: number, signal: AbortSignal) => Promise<ShapePage>} fetchPage
 * @property {(item: GridItem, index: number) => HTMLElement} createCell
 * @property {(firstPage: ShapePage) => void} onReload
 */

export class VirtualGrid {
  totalCount = 0;
  /** @type {Map<number, GridItem[] | null>} by page index; null while the page is loading */
  #pageCache = new Map();
  /** @type {Map<number, {renderKey: string, node: HTMLElement}>} by shape index */
  #cells = new Map();
  #cellContainer = h("div", "card-list");
  element = h("div", "virtual-grid", this.#cellContainer);
  #layout = { columnCount: 1, rowPitch: 1, scrollScale: 1 };
  #fetchTimer = 0;
  /** @type {number | null} */
  #pendingFocusIndex = null;
  #dataSource;
  #createSignal;
  #requestSignal;

  /** @param {GridDataSource} dataSource @param {AbortSignal} signal */
  constructor(dataSource, signal) {
    this.#dataSource = dataSource;
    this.#createSignal = createSignalFactory(signal);
    this.#requestSignal = signal;
    for (const eventType of ["scroll", "resize"]) {
      addEventListener(eventType, () => this.render(), { signal, passive: true });
    }
    addEventListener(
      "scrollrestored",
      (event) => /** @type {CustomEvent} */ (event).detail.push(this.#loadVisibleCells()),
      { signal },
    );
    this.element.addEventListener("keydown", (event) => this.#handleKeyDown(event));
    signal.addEventListener("abort", () => clearTimeout(this.#fetchTimer));
  }

  /** Refetch the first page and the visible ones. Stale cells stay until the responses arrive. */
  async reload() {
    this.#requestSignal = this.#createSignal();
    const pageIndices = [...new Set([0, ...this.#cells.keys()].map(getPageIndex))];
    const pages = await Promise.all(pageIndices.map((pageIndex) => this.#fetchPage(pageIndex)));
    this.#pageCache = new Map(pageIndices.map((pageIndex, i) => [pageIndex, toItems(pages[i])]));
    this.totalCount = pages[0].total;
    this.#dataSource.onReload(pages[0]);
    this.render();
  }

  /** Update the cells for the current scroll offset, and schedule a fetch of missing pages. */
  render() {
    if (!this.element.checkVisibility()) return;
    const { columnCount, rowPitch, scrollScale } = this.#updateLayout();
    const scrollOffset = Math.max(-this.element.getBoundingClientRect().top, 0);
    const firstVisibleRow = Math.floor((scrollOffset * scrollScale) / rowPitch);
    const firstRow = Math.max(firstVisibleRow - OVERSCAN_ROWS, 0);
    const rowCount = Math.ceil(innerHeight / rowPitch) + 2 * OVERSCAN_ROWS + 1;
    const start = firstRow * columnCount;
    const end = Math.min((firstRow + rowCount) * columnCount, this.totalCount);
    const translateY = firstRow * rowPitch - scrollOffset * (scrollScale - 1);
    this.#cellContainer.style.translate = `0 ${translateY}px`;

    for (const [index, { renderKey, node }] of this.#cells) {
      if (index >= start && index < end && renderKey === this.#getRenderKey(index)) continue;
      if (node.contains(document.activeElement) && index >= start) {
        this.#pendingFocusIndex ??= index;
      }
      node.querySelector("img")?.removeAttribute("src"); // cancels the thumbnail request
      node.remove();
      this.#cells.delete(index);
    }
    let nextNode = null;
    for (let index = end - 1; index >= start; index--) {
      nextNode =
        this.#cells.get(index)?.node ??
        this.#cellContainer.insertBefore(this.#createCell(index), nextNode);
    }
    const link = this.#cells.get(this.#pendingFocusIndex ?? -1)?.node.querySelector("a");
    if (link) {
      link.focus({ preventScroll: true });
      this.#pendingFocusIndex = null;
    }
    const prefetchEnd = end + rowCount * columnCount;
    clearTimeout(this.#fetchTimer);
    this.#fetchTimer = setTimeout(() => this.#fetchRange(start, prefetchEnd), FETCH_DEBOUNCE_MS);
  }

  async #loadVisibleCells() {
    this.render();
    if ([...this.#cells.keys()].some((index) => !this.#getItem(index))) await this.reload();
  }

  #updateLayout() {
    const style = getComputedStyle(this.#cellContainer);
    const columnWidths = style.gridTemplateColumns.split(" ").map(Number.parseFloat);
    const columnCount = columnWidths.length;
    const captionHeight = Number.parseFloat(style.getPropertyValue("--caption-height"));
    const rowHeight = columnWidths[0] + captionHeight;
    const rowPitch = rowHeight + Number.parseFloat(style.rowGap);
    const height = Math.ceil(this.totalCount / columnCount) * rowPitch;
    const scrollScale =
      height > MAX_HEIGHT_PX ? (height - innerHeight) / (MAX_HEIGHT_PX - innerHeight) : 1;
    this.#cellContainer.style.gridAutoRows = `${rowHeight}px`;
    this.element.style.height = `${Math.min(height, MAX_HEIGHT_PX)}px`;
    this.#layout = { columnCount, rowPitch, scrollScale };
    return this.#layout;
  }

  /** @param {number} index */
  #getItem(index) {
    return this.#pageCache.get(getPageIndex(index))?.[index % PAGE_SIZE];
  }

  /**
   * Return a string that changes whenever the cell must be recreated.
   * @param {number} index
   */
  #getRenderKey(index) {
    const item = this.#getItem(index);
    return item ? JSON.stringify([item.shape, item.keys.length]) : "";
  }

  /** @param {number} index */
  #createCell(index) {
    const item = this.#getItem(index);
    const node = item
      ? this.#dataSource.createCell(item, index)
      : h("div", "card placeholder", h("span", "tile"));
    this.#cells.set(index, { renderKey: this.#getRenderKey(index), node });
    return node;
  }

  /** @param {number} pageIndex */
  #fetchPage(pageIndex) {
    return this.#dataSource.fetchPage(pageIndex * PAGE_SIZE, PAGE_SIZE, this.#requestSignal);
  }

  /**
   * Fetch the uncached pages of the shapes in [start, end), and evict distant pages.
   * @param {number} start
   * @param {number} end
   */
  async #fetchRange(start, end) {
    const cache = this.#pageCache;
    const endPageIndex = Math.ceil(Math.min(end, this.totalCount) / PAGE_SIZE);
    for (let pageIndex = getPageIndex(start); pageIndex < endPageIndex; pageIndex++) {
      if (cache.has(pageIndex)) continue;
      cache.set(pageIndex, null);
      const page = await this.#fetchPage(pageIndex).finally(() => cache.delete(pageIndex));
      if (cache !== this.#pageCache) return; // reload() replaced the cache during the request
      if (page.total !== this.totalCount) return this.reload();
      cache.set(pageIndex, toItems(page));
      for (const cachedIndex of cache.keys()) {
        if (Math.abs(cachedIndex - pageIndex) > MAX_CACHED_PAGES / 2) cache.delete(cachedIndex);
      }
      this.render();
    }
  }

  /**
   * Arrow keys, Home and End move the focus; Space toggles selection, and with Shift a range.
   * @param {KeyboardEvent} event
   */
  #handleKeyDown(event) {
    const focusedEntry = [...this.#cells].find(([, { node }]) =>
      node.contains(document.activeElement),
    );
    if (!focusedEntry || event.altKey || event.metaKey) return;
    const [focusedIndex, focusedCell] = focusedEntry;
    const currentIndex = this.#pendingFocusIndex ?? focusedIndex;
    if (event.key === " " && event.target instanceof HTMLAnchorElement) {
      event.preventDefault();
      const click = new MouseEvent("click", { shiftKey: event.shiftKey });
      focusedCell.node.querySelector("input")?.dispatchEvent(click);
    }
    const { columnCount } = this.#layout;
    /** @type {Record<string, number>} */
    const indexByKey = {
      ArrowLeft: currentIndex - 1,
      ArrowRight: currentIndex + 1,
      ArrowUp: currentIndex - columnCount,
      ArrowDown: currentIndex + columnCount,
      Home: 0,
      End: this.totalCount - 1,
    };
    const targetIndex = indexByKey[event.key];
    if (!(targetIndex >= 0 && targetIndex < this.totalCount)) return;
    event.preventDefault();
    this.#scrollToIndex(targetIndex);
    this.#pendingFocusIndex = targetIndex;
    this.render();
  }

  /**
   * Scroll the cell's row to between 1/5 and 7/8 of the viewport height.
   * @param {number} index
   */
  #scrollToIndex(index) {
    const { columnCount, rowPitch, scrollScale } = this.#layout;
    const { top } = this.element.getBoundingClientRect();
    const rowOffset = Math.floor(index / columnCount) * rowPitch;
    const currentY = rowOffset + (top < 0 ? top * scrollScale : top);
    const targetY = Math.max(Math.min(currentY, (innerHeight * 7) / 8 - rowPitch), innerHeight / 5);
    const scrollOffset = rowOffset - targetY;
    scrollBy(0, top + (scrollOffset > 0 ? scrollOffset / scrollScale : scrollOffset));
  }
}

/** @param {ShapePage} page */
function toItems({ shapes, stacks }) {
  return shapes.map((shape) => ({ shape, keys: stacks[shape.key] ?? [shape.key] }));
}

/** @param {number} shapeIndex */
function getPageIndex(shapeIndex) {
  return Math.floor(shapeIndex / PAGE_SIZE);
}
