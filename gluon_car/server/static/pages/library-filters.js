// Filter controls of a list of shapes. Each filter is a URL parameter, named as in /api/shapes.

import { getJson } from "../api.js";
import { createButton, createIcon, h, setChildrenPreservingFocus } from "../dom.js";
import { formatLabel, formatNumber, getBasename, getDirname } from "../format.js";
import { watchData } from "../live-data.js";
import { updateHistoryState } from "../router.js";

/**
 * @typedef {Record<string, string | null>} Filters
 * @typedef {(changes: Filters) => unknown} FilterChangeCallback
 */

/** @type {Record<string, (value: string) => string>} */
const CHIP_FORMATTERS = {
  folder: (value) => `In ${value}`,
  name: (value) => `Path has “${value}”`,
  format: (value) => value.toUpperCase(),
  smallest: (value) => `Size from ${value}`,
  largest: (value) => `Size up to ${value}`,
  label: (value) => `Label: ${formatLabel(value)}`,
  labelled: (value) => (value === "true" ? "Labelled" : "Not labelled"),
  stack: () => "The files of one asset",
  proposed: (value) => `Proposed: ${formatLabel(value)}`,
};
export const FILTER_NAMES = [...Object.keys(CHIP_FORMATTERS), "order"];
const SORT_ORDERS = { name: "By name", newest: "Newest", largest: "Largest", smallest: "Smallest" };
const MAX_DIRECTORY_OPTIONS = 300;
const INPUT_DEBOUNCE_MS = 300;

/**
 * Create the controls for the keys of `filters`, and keep their counts current.
 * `onChange` must assign its changes to `filters`, and then call `reload`.
 * @param {Filters} filters
 * @param {FilterChangeCallback} onChange
 * @param {AbortSignal} signal
 */
export function createFilterPanel(filters, onChange, signal) {
  const chips = h("div", "row");
  const facetLists = h("div");
  const { nameInput, sizeGroup, syncInputs } = createFilterInputs(filters, onChange);
  // The inputs come first, so that they stay in place while the lists change.
  const sidebar = h(
    "aside",
    { class: "sidebar filters", "aria-label": "Filters" },
    "name" in filters && nameInput,
    sizeGroup,
    facetLists,
  );
  /** @param {boolean} filtersExpanded */
  function setExpanded(filtersExpanded) {
    toggle.ariaExpanded = `${sidebar.classList.toggle("expanded", filtersExpanded)}`;
    updateHistoryState({ filtersExpanded });
  }
  const toggle = createButton(
    [createIcon("filter"), "Filters"],
    () => setExpanded(toggle.ariaExpanded !== "true"),
    { class: "button mobile-only" },
  );
  setExpanded(history.state?.filtersExpanded ?? false);
  const loaded = watchData(signal, {
    /** @returns {Promise<[Facets, Filters]>} */
    load: (requestSignal) => Promise.all([getJson("/facets", filters, requestSignal), filters]),
    render([facets]) {
      setChildrenPreservingFocus(facetLists, createFacetLists(filters, facets, onChange));
      setChildrenPreservingFocus(chips, createFilterChips(filters, onChange));
    },
    // The list of shapes reports an invalid filter. Its chip can still remove it.
    renderError: () => setChildrenPreservingFocus(chips, createFilterChips(filters, onChange)),
  });
  async function reload() {
    syncInputs();
    await (await loaded)();
  }
  /** Return whether the controls are open above the list, as on a phone, and scroll with it. */
  const isInline = () => toggle.checkVisibility() && sidebar.checkVisibility();
  return { sidebar, toggle, chips, loaded, reload, isInline };
}

/** @param {Filters} filters @param {FilterChangeCallback} onChange */
function createFilterChips(filters, onChange) {
  return Object.entries(CHIP_FORMATTERS).map(([name, formatChip]) => {
    const value = filters[name];
    if (value === null || value === undefined) return null;
    const attributes = { class: "chip", title: "Remove this filter" };
    const content = [h("span", {}, formatChip(value)), createIcon("close")];
    return createButton(content, () => onChange({ [name]: null }), attributes);
  });
}

/** @param {Filters} filters @param {FilterChangeCallback} onChange */
export function createSortOrderSelect(filters, onChange) {
  const options = Object.entries(SORT_ORDERS).map(([value, text]) =>
    h("option", { value, selected: value === filters.order }, text),
  );
  const select = h("select", { "aria-label": "Order" }, options);
  select.addEventListener("change", () => onChange({ order: select.value }));
  return select;
}

/**
 * Create the name and size inputs. They are never recreated, so a refresh cannot interrupt typing;
 * `syncInputs` copies `filters` into the unfocused ones.
 * @param {Filters} filters
 * @param {FilterChangeCallback} onChange
 */
function createFilterInputs(filters, onChange) {
  const numberAttributes = { type: "number", min: 0, step: "any" };
  const inputs = {
    name: h("input", { type: "search", placeholder: "Filter by name", "aria-label": "Name" }),
    smallest: h("input", {
      ...numberAttributes,
      placeholder: "From",
      "aria-label": "Smallest size",
    }),
    largest: h("input", { ...numberAttributes, placeholder: "To", "aria-label": "Largest size" }),
  };
  for (const [name, input] of Object.entries(inputs)) {
    const applyValue = () =>
      input.isConnected && input.validity.valid && onChange({ [name]: input.value.trim() || null });
    let debounceTimer = 0;
    input.addEventListener("input", () => {
      clearTimeout(debounceTimer);
      debounceTimer = setTimeout(applyValue, INPUT_DEBOUNCE_MS);
    });
  }
  const syncInputs = () => {
    for (const [name, input] of Object.entries(inputs)) {
      if (input !== document.activeElement) input.value = filters[name] ?? "";
    }
  };
  syncInputs();
  const sizeGroup = createOptionGroup(
    "Longest side",
    h("div", "range", inputs.smallest, inputs.largest),
    h("p", "small", "In millimetres, or the file's own numbers if it states no unit."),
  );
  return { nameInput: inputs.name, sizeGroup, syncInputs };
}

/** @param {Filters} filters @param {Facets} facets @param {FilterChangeCallback} onChange */
function createFacetLists(filters, facets, onChange) {
  /**
   * Create a toggle button that sets or clears the filters in `allValues`.
   * @param {string} text
   * @param {number} shapeCount
   * @param {Filters} allValues
   * @param {Node} [icon] given for directory options only
   */
  function createOption(text, shapeCount, allValues, icon) {
    const values = Object.fromEntries(
      Object.entries(allValues).filter(([name]) => name in filters),
    );
    const isActive = Object.entries(values).every(([name, value]) => filters[name] === value);
    const clearedValues = Object.fromEntries(Object.keys(values).map((name) => [name, null]));
    const countBadge = shapeCount > 0 && h("span", "count", formatNumber(shapeCount));
    return createButton(
      [icon, h("span", "name", text), countBadge],
      () => onChange(isActive ? clearedValues : values),
      { class: "option", "aria-pressed": `${isActive}`, "data-focus-key": icon ? "folder" : text },
    );
  }
  const directory = filters.folder;
  const directoryOptions = facets.folders
    .slice(0, MAX_DIRECTORY_OPTIONS)
    .map(({ name, shapes }) => {
      const path = directory ? `${directory}/${name}` : name;
      return createOption(name, shapes, { folder: path }, createIcon("folder"));
    });
  if (directory) {
    const parentDirectory = getDirname(directory) || null;
    const text = getBasename(parentDirectory ?? "All");
    directoryOptions.unshift(
      createOption(text, 0, { folder: parentDirectory }, createIcon("back")),
    );
  }
  const omittedCount = facets.folders.length - MAX_DIRECTORY_OPTIONS;
  const formatOptions = facets.formats.map(({ name, shapes }) =>
    createOption(name.toUpperCase(), shapes, { format: name }),
  );
  const labelOptions = facets.labels.map(({ name, shapes }) =>
    createOption(formatLabel(name), shapes, { label: name, labelled: null, proposed: null }),
  );
  const unlabeledOption =
    "labelled" in filters &&
    createOption("Not labelled", facets.unlabelled, {
      label: null,
      labelled: "false",
    });
  return [
    directoryOptions.length > 0 &&
      createOptionGroup("Folders", h("div", "scrollable", directoryOptions)),
    omittedCount > 0 &&
      h("p", "small", `${formatNumber(omittedCount)} more; filter by name to find them.`),
    formatOptions.length > 0 && createOptionGroup("Format", ...formatOptions),
    labelOptions.length > 0 &&
      createOptionGroup("Label", h("div", "scrollable", labelOptions, unlabeledOption)),
  ];
}

/** @param {string} title @param {import("../dom.js").Child[]} content */
function createOptionGroup(title, ...content) {
  const attributes = { class: "option-group", role: "group", "aria-label": title };
  return h("div", attributes, h("h2", {}, title), content);
}
