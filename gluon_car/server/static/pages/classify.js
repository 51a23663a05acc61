// The classification page: a CAR-Net prediction for one shape, with its region correspondences.

import { buildUrl, createSignalFactory, getJson } from "../api.js";
import { createFilePickerButton, fetchFileResult } from "../components/file-input.js";
import { createMeter } from "../components/meter.js";
import { getShapePageUrl } from "../components/shape-card.js";
import { createErrorView, createLoadingView, createStateView } from "../components/state-views.js";
import { h, setChildren } from "../dom.js";
import { formatPercent, getBasename } from "../format.js";
import { watchData } from "../live-data.js";
import { navigate, renderRoute, setTitle } from "../router.js";
import { serverStatus } from "../status.js";
import { createCorrespondenceView } from "./correspondence-view.js";

/** @param {import("../router.js").RouteContext} context */
export async function renderClassifyPage({ root, params, signal }) {
  setTitle("Classify");
  const [key, file, model] = ["key", "file", "model"].map((name) => params.get(name));
  const content = h("div");
  const subtitle = h("span", "count", file);
  const modelSelect = h(
    "select",
    { "aria-label": "Model", "data-focus-key": "model" },
    h("option", { value: "" }, "Model: automatic"),
    serverStatus.models.map((value) =>
      h("option", { value, selected: value === model }, serverStatus.model_titles[value]),
    ),
  );
  modelSelect.addEventListener("change", () => {
    const url = buildUrl("/classify", { key, file, model: modelSelect.value || null });
    navigate(url, { fileId: history.state?.fileId });
  });
  const pickerButton = (key || file) && createFilePickerButton("/classify", "Choose another");
  const title = h("div", "title", h("h1", {}, "Classify"), subtitle);
  setChildren(
    root,
    h("div", "toolbar", title, h("div", "row", modelSelect, pickerButton)),
    content,
  );

  const createSignal = createSignalFactory(signal);
  /** @param {(signal: AbortSignal) => Promise<Classification | undefined>} fetchResult */
  async function renderResult(fetchResult) {
    const resultSignal = createSignal();
    setChildren(content, createLoadingView("Classifying…"));
    try {
      const result = await fetchResult(resultSignal);
      const panels = result && [
        createPredictionPanel(result),
        createCorrespondenceView(result, resultSignal),
      ];
      setChildren(content, panels ? h("div", "classification", panels) : createDropZone(file));
    } catch (error) {
      if (!resultSignal.aborted) setChildren(content, createErrorView(error, renderRoute));
    }
  }

  if (key) {
    await watchData(signal, {
      async load(requestSignal) {
        /** @type {ShapeDetails} */
        const { shape, bytes } = await getJson(`/shapes/${key}`, {}, requestSignal);
        return { url: getShapePageUrl(shape), name: shape.name, bytes }; // the URL changes with an edit
      },
      render({ url, name }) {
        setChildren(subtitle, h("a", { href: url }, getBasename(name)));
        return renderResult((resultSignal) => getJson("/classify", { key, model }, resultSignal));
      },
    });
  } else if (file) {
    await renderResult((resultSignal) => fetchFileResult("/classify", { model }, resultSignal));
  } else {
    setChildren(content, createDropZone(null));
  }
}

/** @param {string} className */
const formatClassName = (className) => className.replaceAll("_", " ");

/** @param {Classification} result */
function createPredictionPanel({ label, probability, candidates, model, classes, up }) {
  const rows = candidates.map((candidate) =>
    h(
      "li",
      candidate.label === label ? "choice predicted" : "choice",
      h("span", "name", formatClassName(candidate.label)),
      createMeter(candidate.probability),
      h("span", "count", formatPercent(candidate.probability)),
    ),
  );
  const summary = label
    ? `${formatPercent(probability)} sure${up ? `, with ${up.toUpperCase()} as up` : ""}`
    : "It is unlike the shapes that this model learned from. Its nearest guesses:";
  return h(
    "section",
    { class: "panel prediction", "aria-label": "Prediction" },
    h("h2", {}, label ? formatClassName(label) : "None of its classes"),
    h("p", "small", summary),
    h("ol", "choices", rows),
    h("p", "small model-title", h("b", {}, serverStatus.model_titles[model])),
    h("p", "small", `It knows ${classes.map(formatClassName).join(", ")}.`),
  );
}

/** @param {string | null} missingFileName a file that the browser no longer holds */
function createDropZone(missingFileName) {
  const [title, description] = missingFileName
    ? [
        "Choose the file again",
        `This browser no longer holds ${missingFileName}. Choose it, or drop it here.`,
      ]
    : [
        "What is this shape?",
        "Drop a mesh or a scan here, or open a shape of the library and press Classify. " +
          "You will see a CAR-Net's prediction, and the regions that it matched across its views.",
      ];
  const view = createStateView("cube", title, description, createFilePickerButton("/classify"));
  return h("div", "drop-zone", view);
}
