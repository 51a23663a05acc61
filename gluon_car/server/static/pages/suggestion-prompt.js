// One label suggestion, with controls to accept, correct or skip it.

import { createMeter } from "../components/meter.js";
import { createCategoryInput } from "../components/selection.js";
import { getShapePageUrl } from "../components/shape-card.js";
import { createButton, createForm, h } from "../dom.js";
import { formatExtents, formatPercent, getBasename, getDirname } from "../format.js";

const DIGIT_SHORTCUT_COUNT = 9;

/**
 * Create the prompt's elements. Each control declares its shortcut in `aria-keyshortcuts`.
 * @param {LabelSuggestion} suggestion
 * @param {CategoryCounts[]} categories
 * @param {(label: string, create: boolean) => unknown} onLabel
 * @param {() => unknown} onSkip
 */
export function createSuggestionPrompt({ shape, label, candidates }, categories, onLabel, onSkip) {
  // If every category can have a digit, list them in a fixed order so that shortcuts are stable.
  const choiceLabels =
    categories.length <= DIGIT_SHORTCUT_COUNT
      ? categories.map((category) => category.name)
      : candidates.map((candidate) => candidate.label);

  /** @param {string} shortcut @param {string} choiceLabel @param {string} text */
  function createChoiceButton(shortcut, choiceLabel, text) {
    const content = [h("kbd", {}, shortcut), h("span", "name", text)];
    const probability = candidates.find(
      (candidate) => candidate.label === choiceLabel,
    )?.probability;
    if (probability !== undefined) {
      content.push(createMeter(probability), h("span", "count", formatPercent(probability)));
    }
    return createButton(content, () => onLabel(choiceLabel, false), {
      class: choiceLabel === label ? "choice predicted" : "choice",
      "aria-keyshortcuts": shortcut,
    });
  }

  const { input, datalist } = createCategoryInput("Another category, old or new");
  input.setAttribute("aria-keyshortcuts", "c");
  input.addEventListener("keydown", ({ key }) => key === "Escape" && input.blur());
  const submitCustomLabel = () => onLabel(input.value, true);
  const acceptButton = createButton(
    ["Accept", h("kbd", {}, "Enter")],
    () => onLabel(label, false),
    {
      class: "button primary",
      "aria-keyshortcuts": "Enter",
      "data-focus-key": "accept",
    },
  );
  const skipButton = createButton(["Skip", h("kbd", {}, "S")], onSkip, {
    "aria-keyshortcuts": "s",
    "data-focus-key": "skip",
  });
  const caption = [getDirname(shape.name), formatExtents(shape)].filter(Boolean).join(" · ");
  const headingContent = label ? ["Is it ", h("b", {}, label), "?"] : "None of these?";
  return [
    h("a", { class: "name", href: getShapePageUrl(shape) }, getBasename(shape.name)),
    h("span", "caption", caption),
    h("h2", { "aria-live": "polite" }, headingContent),
    h("div", "row", acceptButton, skipButton),
    h(
      "div",
      "choices",
      choiceLabels.map((choiceLabel, i) =>
        createChoiceButton(`${i + 1}`, choiceLabel, choiceLabel),
      ),
      createChoiceButton("0", "", "None fits"),
      createForm("custom-label", submitCustomLabel, h("kbd", {}, "C"), input, datalist),
    ),
  ];
}
