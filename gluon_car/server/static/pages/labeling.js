// The labeling page (/sort): accept or correct label suggestions, lowest confidence first.

import { buildUrl, getJson, sendJson, uploadFile } from "../api.js";
import { createThumbnail } from "../components/shape-card.js";
import { ShapeViewer } from "../components/shape-viewer.js";
import { createStateView } from "../components/state-views.js";
import { showToast } from "../components/toast.js";
import { showUndoToast } from "../components/undo-toast.js";
import {
  createButton,
  createIcon,
  createLinkButton,
  h,
  isTextInputEvent,
  setChildren,
  setChildrenPreservingFocus,
} from "../dom.js";
import { formatCount, formatLabel, formatNumber, getBasename } from "../format.js";
import { watchData } from "../live-data.js";
import { navigate, renderRoute, setTitle } from "../router.js";
import { createCategoryPanel } from "./category-panel.js";
import { createSuggestionPrompt } from "./suggestion-prompt.js";

const UPCOMING_COUNT = 12;
const MAX_REQUEST_LIMIT = 1000;
// A shape that is labeled within this time needs only its thumbnail, not its geometry.
const VIEWER_DEBOUNCE_MS = 400;

/** @param {import("../router.js").RouteContext} context */
export async function renderLabelingPage({ root, params, signal }) {
  setTitle("Sort");
  const category = params.get("category");
  const toolbar = h("div", "toolbar");
  const content = h("div");
  const promptContainer = h("div", "suggestion-prompt");
  const upcomingContainer = h("div");
  const viewer = new ShapeViewer(signal);
  const suggestionPanel = h("div", "panel viewer-layout", viewer.element, promptContainer);
  const categoryPanel = createCategoryPanel(() => showQueue());
  const importControl = createImportControl(signal);
  /** @type {Set<string>} */
  const skippedKeys = new Set();
  let displayedKey = "";
  let firstKey = ""; // keeps a shape displayed when a change elsewhere reloads the queue
  let isActionPending = false;

  /** @param {string} key the key of a shape to move to the front of the queue */
  function showQueue(key = "") {
    skippedKeys.delete(key);
    firstKey = key;
    return reload();
  }

  /** @param {AbortSignal} requestSignal */
  async function loadQueue(requestSignal) {
    const limit = Math.min(UPCOMING_COUNT + 1 + skippedKeys.size, MAX_REQUEST_LIMIT);
    /** @type {SuggestionQueue} */
    const queue = await getJson("/proposals", { category, limit, first: firstKey }, requestSignal);
    const pending = queue.proposals.filter(({ shape }) => !skippedKeys.has(shape.key));
    const skippedCount = queue.proposals.length - pending.length;
    firstKey = pending[0]?.shape.key ?? "";
    return { queue, pending, skippedCount };
  }

  /** @param {Awaited<ReturnType<typeof loadQueue>>} data */
  function renderQueue({ queue, pending: [current, ...upcoming], skippedCount }) {
    if (category && !queue.categories.some(({ name }) => name === category)) {
      return navigate("/sort");
    }
    categoryPanel.render(queue, category);
    const actions = createActions(queue, queue.waiting - skippedCount);
    setChildrenPreservingFocus(toolbar, createHeading(queue, category), actions);
    if (current) renderSuggestion(current, upcoming, queue);
    else setChildren(content, createEmptyView(queue, category, categoryPanel.input));
    displayedKey = current?.shape.key ?? "";
  }

  /**
   * @param {LabelSuggestion} suggestion
   * @param {LabelSuggestion[]} upcoming
   * @param {SuggestionQueue} queue
   */
  function renderSuggestion(suggestion, upcoming, queue) {
    const { key } = suggestion.shape;
    /** @param {string} label @param {boolean} create whether the label can be a new category */
    const onLabel = (label, create) =>
      runAction(() => sendJson("PUT", "/labels", { keys: [key], label, create }));
    const onSkip = () => runAction(async () => void skippedKeys.add(key));
    // A reload during indexing must not discard a category name that is being typed.
    const isTyping = !isActionPending && promptContainer.querySelector("input:focus");
    if (!isTyping || key !== displayedKey) {
      const prompt = createSuggestionPrompt(suggestion, queue.categories, onLabel, onSkip);
      setChildrenPreservingFocus(promptContainer, prompt);
    }
    if (key !== displayedKey) viewer.showShape(suggestion.shape, VIEWER_DEBOUNCE_MS);
    const upcomingButtons = upcoming
      .slice(0, UPCOMING_COUNT)
      .map(({ shape, label }) =>
        createButton(
          [h("span", "tile", createThumbnail(shape)), h("span", "caption", formatLabel(label))],
          () => showQueue(shape.key),
          { class: "upcoming-item", title: getBasename(shape.name) },
        ),
      );
    setChildren(
      upcomingContainer,
      upcomingButtons.length > 0 && [
        h("h2", "section-heading", "Up next"),
        h("div", "upcoming-list", upcomingButtons),
      ],
    );
    if (!suggestionPanel.isConnected) setChildren(content, suggestionPanel, upcomingContainer);
  }

  /**
   * Run `action` and reload the queue. Ignored while another action is pending, so that a second
   * key press cannot label a shape that is not yet displayed.
   * @param {() => Promise<string | void>} action may resolve to the key of the next shape to show
   */
  async function runAction(action) {
    if (isActionPending) return;
    isActionPending = true;
    try {
      await showQueue((await action()) || "");
    } finally {
      isActionPending = false;
    }
  }

  async function undoLastAction() {
    /** @type {UndoEntry} */
    const undoEntry = await sendJson("POST", "/undo");
    showToast(`Undid: ${undoEntry.name}`);
    return undoEntry.shape ?? "";
  }

  /** @param {SuggestionQueue} queue @param {number} pendingCount of shapes that are not skipped */
  function createActions(queue, pendingCount) {
    const acceptAll = () =>
      runAction(() =>
        sendJson("POST", "/proposals/accept", { category, skipped: [...skippedKeys] }),
      );
    const undoContent = [createIcon("undo"), "Undo", h("kbd", {}, "U")];
    return h(
      "div",
      "row",
      category !== null &&
        pendingCount > 0 && [
          createLinkButton(buildUrl("/", { proposed: category }), "See them all"),
          createButton(`Accept all ${formatNumber(pendingCount)}`, acceptAll),
        ],
      createButton(undoContent, () => runAction(undoLastAction), {
        disabled: !queue.undo,
        title: queue.undo && `Undo: ${queue.undo}`,
        "aria-keyshortcuts": "u",
        "data-focus-key": "undo",
      }),
      importControl,
      queue.categories.length > 0 && createExportMenu(),
    );
  }

  addEventListener("keydown", (event) => handleShortcut(root, event), { signal });
  root.addEventListener("click", handleButtonClick, { signal, capture: true });
  const reload = await watchData(signal, { load: loadQueue, render: renderQueue });
  const section = h("section", {}, content);
  setChildren(root, h("div", "sidebar-layout", toolbar, categoryPanel.element, section));
}

/** @param {MouseEvent} event */
function handleButtonClick(event) {
  const button = /** @type {Element} */ (event.target).closest("button");
  // Blur it, or Enter would activate it again instead of accepting the suggestion.
  if (event.detail) button?.blur();
  // The second click of a double click would answer for the next shape.
  if (event.detail > 1 && button?.closest(".suggestion-prompt")) event.stopPropagation();
}

/**
 * Create the button and hidden file input that import a table of labels.
 * @param {AbortSignal} signal
 */
function createImportControl(signal) {
  async function importLabels() {
    const file = input.files?.[0];
    input.value = ""; // lets the same file be chosen again
    if (!file) return;
    /** @type {LabelImport} */
    const { labelled, unmatched, undo_id } = await uploadFile("/labels.csv", file, {}, signal);
    const unmatchedText = unmatched.length
      ? `; ${formatCount(unmatched.length, "row")} matched no shape, such as ${unmatched[0]}`
      : "";
    showUndoToast(
      `Imported the labels of ${formatCount(labelled, "shape")}${unmatchedText}`,
      undo_id,
    );
  }
  const attributes = { type: "file", accept: ".csv,.tsv,.txt,.gz", hidden: true };
  const input = h("input", { ...attributes, onchange: importLabels });
  const button = createButton("Import CSV", () => input.click(), { "data-focus-key": "import" });
  return h("span", {}, button, input);
}

/**
 * Activate the control in `root` whose `aria-keyshortcuts` matches `event`. Ctrl+Z maps to U.
 * @param {Element} root
 * @param {KeyboardEvent} event
 */
function handleShortcut(root, event) {
  const hasCommandModifier = event.ctrlKey || event.metaKey;
  const key = hasCommandModifier ? event.key === "z" && "u" : event.key;
  const hasNativeAction = key === "Enter" && document.activeElement?.matches("a, button, summary");
  if (!key || hasNativeAction || isTextInputEvent(event) || event.altKey || event.repeat) return;
  const control = root.querySelector(`[aria-keyshortcuts="${CSS.escape(key)}" i]`);
  if (!(control instanceof HTMLElement)) return;
  event.preventDefault();
  if (control instanceof HTMLInputElement) control.focus();
  else control.click();
}

/** @param {SuggestionQueue} queue */
function countLabeledShapes({ categories, unplaced }) {
  return [...categories, unplaced].reduce((sum, category) => sum + category.labelled, 0);
}

/** @param {SuggestionQueue} queue @param {string | null} category */
function createHeading(queue, category) {
  const title = category === null ? "Sort" : `Proposed: ${formatLabel(category)}`;
  const labeledCount = formatNumber(countLabeledShapes(queue));
  const progressText = `${labeledCount} of ${formatCount(queue.shapes, "shape")} labelled`;
  return h("div", "title", h("h1", {}, title), h("span", "count", progressText));
}

function createExportMenu() {
  /** @param {string} text @param {boolean} includeSuggestions */
  const createItem = (text, includeSuggestions) => {
    const href = buildUrl("/api/labels.csv", { with_proposals: includeSuggestions });
    const onclick = () => menu.removeAttribute("open");
    return h("a", { class: "option", href, download: "", onclick }, text);
  };
  const menu = h(
    "details",
    "menu",
    h("summary", "button", createIcon("download"), "Export CSV"),
    h(
      "div",
      "panel",
      createItem("Your labels", false),
      createItem("Your labels and the proposals", true),
    ),
  );
  return menu;
}

/**
 * @param {SuggestionQueue} queue
 * @param {string | null} category
 * @param {HTMLElement} categoryInput
 */
function createEmptyView(queue, category, categoryInput) {
  const libraryLink = createLinkButton("/", "Pick examples");
  const examplesHint = "tick a few examples in the library and give them a label";
  if (!queue.shapes) {
    const description = "Proposals appear here once some are indexed.";
    return createStateView("folder", "No shapes yet", description);
  }
  if (!queue.categories.length) {
    const instruction = `Name a few categories in English, or ${examplesHint}.`;
    const description = `${instruction} Every other shape gets a proposal.`;
    const focusButton = createButton("Name categories", () => categoryInput.focus(), {
      class: "button primary",
    });
    return createStateView("label", "Sort your library", description, focusButton, libraryLink);
  }
  if (queue.waiting) {
    const restartButton = createButton("Go through them", renderRoute);
    return createStateView("check", "Only skipped shapes are left", "", restartButton);
  }
  if (countLabeledShapes(queue) === queue.shapes) {
    const description = "Export the CSV to train a model on your labels.";
    return createStateView("check", "Every shape is labelled", description);
  }
  if (category !== null) {
    const allCategoriesLink = createLinkButton("/sort", "Sort the rest");
    return createStateView("check", "Nothing more is proposed for this", "", allCategoriesLink);
  }
  const description = `To get proposals, ${examplesHint}.`;
  return createStateView("label", "The categories need examples", description, libraryLink);
}
