// The labeling page's sidebar, which lists, creates, edits and deletes categories.

import { buildUrl, sendJson } from "../api.js";
import {
  createButton,
  createForm,
  createIcon,
  createIconButton,
  h,
  setChildren,
  setChildrenPreservingFocus,
} from "../dom.js";
import { formatCount, formatLabel, formatNumber, formatSentence } from "../format.js";
import { serverStatus } from "../status.js";

/**
 * @param {() => Promise<unknown>} onChange called after a category is created, edited or deleted
 */
export function createCategoryPanel(onChange) {
  const list = h("div");
  const input = h("input", {
    placeholder: "chair, lamp, car",
    "aria-label": "New categories",
    autocomplete: "off",
    required: true,
  });
  async function addCategories() {
    const names = input.value.split(",").filter((name) => name.trim());
    await sendJson("POST", "/categories", { names });
    input.value = "";
    input.blur(); // re-enables the keyboard shortcuts
    await onChange();
  }
  const submitButton = h("button", { class: "button", "aria-label": "Add" }, createIcon("plus"));
  const form = createForm("inline", addCategories, input, submitButton);
  const element = h(
    "aside",
    { class: "sidebar", "aria-label": "Categories" },
    h("div", "option-group", h("h2", {}, "New categories"), form),
    list,
  );

  /** @param {CategoryCounts} category @param {boolean} isSelected */
  function createRow(category, isSelected) {
    const { name, labelled, proposed } = category;
    const linkAttributes = {
      class: "option",
      href: buildUrl("/sort", { category: isSelected ? null : name }),
      "aria-current": isSelected && "true",
      "data-focus-key": name,
    };
    const counts = `${formatNumber(labelled)} labelled · ${formatNumber(proposed)} proposed`;
    const onEdit = () => openEditDialog(category, element, onChange);
    return h(
      "div",
      "category",
      h("a", linkAttributes, h("span", "name", formatLabel(name)), h("span", "small", counts)),
      name && createIconButton("edit", `Edit ${name}`, onEdit),
    );
  }

  /** @param {SuggestionQueue} queue @param {string | null} selectedName */
  function render(queue, selectedName) {
    const rows = [...queue.categories, queue.unplaced].map((category) =>
      createRow(category, category.name === selectedName),
    );
    setChildrenPreservingFocus(
      list,
      queue.categories.length > 0 && h("div", "option-group", h("h2", {}, "Categories"), rows),
    );
  }
  return { element, input, render };
}

/**
 * @param {CategoryCounts} category
 * @param {Element} parent
 * @param {() => Promise<unknown>} onChange
 */
function openEditDialog({ name, words, labelled }, parent, onChange) {
  const nameInput = h("input", { value: name, required: true, maxlength: 100 });
  const promptInput = h("input", {
    value: words,
    maxlength: 100,
    disabled: !serverStatus.reads_words,
  });
  const errorMessage = h("p", { class: "error-message", role: "alert" });
  /** @param {Promise<unknown>} request */
  const closeOnSuccess = (request) =>
    request.then(
      () => {
        dialog.close();
        return onChange();
      },
      (error) => setChildren(errorMessage, formatSentence(error.message)),
    );
  const saveButton = h("button", "button primary", "Save");
  /** @type {string | undefined} The existing category that has the typed name. */
  let mergeTarget;
  let previousName = name;
  nameInput.addEventListener("input", () => {
    if (promptInput.value === previousName) promptInput.value = nameInput.value;
    previousName = nameInput.value;
    const typedKey = getCategoryKey(nameInput.value);
    mergeTarget = serverStatus.categories.find(
      (other) => other !== name && getCategoryKey(other) === typedKey,
    );
    setChildren(saveButton, mergeTarget ? `Merge into ${mergeTarget}` : "Save");
    // Enter submits the form, and must not merge before the user has seen the offer.
    saveButton.type = mergeTarget ? "button" : "submit";
    const offer = `${mergeTarget} already exists. Merging moves the labels of ${name} into it.`;
    setChildren(errorMessage, mergeTarget && offer);
  });
  saveButton.addEventListener("click", () => mergeTarget && saveCategory());
  const saveCategory = () => {
    const merge = mergeTarget !== undefined;
    const body = { name, new_name: nameInput.value, words: promptInput.value, merge };
    return closeOnSuccess(sendJson("PUT", "/categories", body));
  };
  const deleteCategory = () => closeOnSuccess(sendJson("DELETE", "/categories", {}, { name }));
  const deleteText = labelled ? `Remove, with ${formatCount(labelled, "label")}` : "Remove";
  /** @type {HTMLDialogElement} */
  const dialog = h(
    "dialog",
    { "aria-label": `Edit ${name}`, onclose: () => dialog.remove() },
    createForm(
      "",
      () => mergeTarget || saveCategory(),
      h("h2", {}, "Edit the category"),
      h("label", {}, "Name", nameInput),
      h("label", {}, "What it looks like, in English", promptInput),
      h("p", "small", "Leave that empty to go by its examples alone."),
      errorMessage,
      h(
        "div",
        "row",
        createButton(deleteText, deleteCategory, { class: "button danger" }),
        createButton("Cancel", () => dialog.close()),
        saveButton,
      ),
    ),
  );
  parent.append(dialog);
  dialog.showModal();
}

/** @param {string} name @returns {string} a key that equates `Chair`, `chair` and `chair.` */
const getCategoryKey = (name) =>
  name.normalize("NFKC").trim().replace(/\s+/g, " ").toLowerCase().replace(/\.$/, "");
