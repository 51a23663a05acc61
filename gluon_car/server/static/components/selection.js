// Multi-selection of shapes, and label assignment.

import { buildUrl, fetchApi } from "../api.js";
import {
  createButton,
  createForm,
  createIconButton,
  createLinkButton,
  h,
  isTextInputEvent,
  setChildren,
} from "../dom.js";
import { formatCount, formatNumber, getBasename } from "../format.js";
import { watchData } from "../live-data.js";
import { serverStatus } from "../status.js";
import { showErrorToast } from "./toast.js";
import { sendUndoableChange } from "./undo-toast.js";

/**
 * The cards that a page lists, for range selection.
 * @typedef {object} CardSource
 * @property {(start: number, end?: number) => string[] | Promise<string[]>} listKeys
 *   the keys of the files in the cards from `start` up to `end`, by default the last
 */

const STORAGE_KEY = "selection";
const MAX_SELECTION_SIZE = 100_000; // the limit of one request to the server

let datalistCount = 0;
/** @type {Set<string>} It outlives a page and a reload, but not the tab. */
let selectedKeys = new Set(JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]"));

/**
 * Create a text input that autocompletes existing category names.
 * @param {string} placeholder
 */
export function createCategoryInput(placeholder) {
  const datalist = h("datalist", { id: `categories-${++datalistCount}` });
  const updateOptions = () => {
    const options = serverStatus.categories.map((value) => h("option", { value }));
    setChildren(datalist, options);
  };
  const input = h("input", {
    list: datalist.id,
    placeholder,
    "aria-label": placeholder,
    autocomplete: "off",
    required: true,
    maxlength: 100,
    onfocus: updateOptions,
  });
  return { input, datalist };
}

/**
 * Assign `label` to the shapes in `keys`, and show a toast with an Undo button.
 * @param {string[]} keys
 * @param {string | null} label null removes the label
 */
export async function saveLabel(keys, label) {
  const countText = formatCount(keys.length, "shape");
  const message = label ? `Labelled ${countText} as ${label.trim()}` : `Unlabelled ${countText}`;
  await sendUndoableChange(message, "PUT", "/labels", { keys, label });
}

/** A page's view of the selected shapes, with a floating toolbar that labels them. */
export class ShapeSelection {
  /** @type {CardSource | undefined} */
  cardSource;
  /** @type {number | null} The index of the last clicked card, where a range starts. */
  anchorIndex = null;
  #countElement = h("b");
  #compareLink = createLinkButton("", "Compare");

  /** @param {AbortSignal} signal */
  constructor(signal) {
    const { input, datalist } = createCategoryInput("Category");
    const labelSelectedShapes = async () => {
      await this.#resolveKeys(signal);
      if (!selectedKeys.size) {
        showErrorToast("the selected files are no longer in the library");
        return;
      }
      await saveLabel([...selectedKeys], input.value);
      input.value = "";
      this.#setKeys([]);
    };
    this.toolbar = createForm(
      "selection-bar",
      labelSelectedShapes,
      this.#countElement,
      createButton("Select all", () => this.#selectAll()),
      this.#compareLink,
      h("div", "inline", input, datalist, h("button", "button primary", "Label")),
      createIconButton("close", "Select none", () => this.#setKeys([])),
    );
    addEventListener("keydown", (event) => this.#handleKeyDown(event), { signal });
    this.#render();
    const renderError = () => {}; // the keys are resolved again before they are labeled
    const load = this.#resolveKeys.bind(this);
    watchData(signal, { load, render: () => {}, renderError });
  }

  /**
   * @param {ShapeSummary} shape
   * @param {number} cardIndex the card's position in `cardSource`
   * @param {string[]} keys of the files that the card stands for
   */
  createCheckbox(shape, cardIndex, keys) {
    const checkbox = h("input", {
      type: "checkbox",
      class: "card-checkbox",
      "aria-label": `Select ${getBasename(shape.name)}`,
      "data-key": shape.key,
      "data-focus-key": `select ${shape.key}`,
      checked: selectedKeys.has(shape.key),
    });
    checkbox.addEventListener("click", async ({ shiftKey }) => {
      const { checked } = checkbox;
      const anchorIndex = shiftKey ? (this.anchorIndex ?? cardIndex) : cardIndex;
      this.anchorIndex = cardIndex;
      this.#toggleKeys(keys, checked);
      if (anchorIndex === cardIndex || !this.cardSource) return;
      const [start, end] = [anchorIndex, cardIndex].sort((a, b) => a - b);
      this.#toggleKeys(await this.cardSource.listKeys(start, end + 1), checked);
    });
    return checkbox;
  }

  /** @param {KeyboardEvent} event */
  #handleKeyDown(event) {
    if (event.key !== "a" || !(event.ctrlKey || event.metaKey) || isTextInputEvent(event)) return;
    event.preventDefault();
    this.#selectAll();
  }

  async #selectAll() {
    this.#toggleKeys((await this.cardSource?.listKeys(0)) ?? [], true);
  }

  /**
   * Replace the keys of renamed or edited files, and remove those of deleted ones.
   * @param {AbortSignal} signal
   */
  async #resolveKeys(signal) {
    if (!selectedKeys.size) return;
    const body = JSON.stringify({ keys: [...selectedKeys] });
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body };
    /** @type {Record<string, string | null>} */
    const newKeys = await (await fetchApi("/keys/resolve", {}, { ...options, signal })).json();
    this.#setKeys([...selectedKeys].flatMap((key) => (key in newKeys ? newKeys[key] : key) ?? []));
  }

  /** @param {string[]} keys @param {boolean} isSelected */
  #toggleKeys(keys, isSelected) {
    const keySet = new Set(keys);
    this.#setKeys([...(isSelected ? selectedKeys.union(keySet) : selectedKeys.difference(keySet))]);
  }

  /** @param {string[]} keys */
  #setKeys(keys) {
    const isTooLarge = keys.length > MAX_SELECTION_SIZE;
    if (!isTooLarge) selectedKeys = new Set(keys);
    this.#render();
    if (isTooLarge) {
      const limit = formatCount(MAX_SELECTION_SIZE, "shape");
      showErrorToast(`at most ${limit} can be selected; narrow the filters`);
    }
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...selectedKeys]));
  }

  #render() {
    const [first, second] = selectedKeys;
    this.#countElement.textContent = `${formatNumber(selectedKeys.size)} selected`;
    this.#compareLink.href = buildUrl("/compare", { first, second });
    this.#compareLink.hidden = selectedKeys.size !== 2;
    this.toolbar.hidden = !selectedKeys.size;
    for (const element of document.querySelectorAll("input.card-checkbox")) {
      const checkbox = /** @type {HTMLInputElement} */ (element);
      checkbox.checked = selectedKeys.has(checkbox.dataset.key ?? "");
    }
  }
}
