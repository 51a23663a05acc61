// The comparison page: two registered shapes in the viewer, each colored by distance to the other.

import { buildUrl, getJson } from "../api.js";
import { createThumbnail, getShapePageUrl } from "../components/shape-card.js";
import { formatOverlap } from "../components/shape-revisions.js";
import { ShapeViewer } from "../components/shape-viewer.js";
import { createLoadingView, createStateView } from "../components/state-views.js";
import { createForm, createLinkButton, h, setChildren } from "../dom.js";
import { formatDeviation, formatNumber, getBasename, getDirname } from "../format.js";
import { watchData } from "../live-data.js";
import { navigate, setTitle } from "../router.js";

/** @import {RouteContext} from "../router.js" */

const CHOICE_COUNT = 24;
/** @type {Record<string, string>} */
const RELATION_TEXTS = {
  identical: "The same shape",
  remeshed: "The same shape, with other triangles",
  scaled: "The same shape, at another size",
  mirrored: "Mirror images",
  different: "Different shapes",
};

/** @param {RouteContext} context */
export async function renderComparePage(context) {
  setTitle("Compare");
  const { root, params, signal } = context;
  const [first, second] = [params.get("first"), params.get("second")];
  if (!first) {
    const text = "Tick two shapes in the library, or open one and choose Compare.";
    const action = createLinkButton("/", "Open the library");
    setChildren(root, createStateView("cube", "Compare two shapes", text, action));
    return;
  }
  if (!second) return renderShapeChooser(context, first);
  const viewer = new ShapeViewer(signal);
  const panel = h("div", "shape-details");
  let side = 0;
  /** @param {number} newSide */
  function showSide(newSide, keepCamera = true) {
    side = newSide;
    viewer.showGeometry(
      "/compare/geometry",
      { first: `${first}`, second: `${second}`, side },
      { keepCamera },
    );
  }
  setChildren(root, createLoadingView("Comparing…"));
  await watchData(signal, {
    load: (requestSignal) => getJson("/compare", { first, second }, requestSignal),
    /** @param {ShapeComparison} comparison */
    render(comparison) {
      setChildren(panel, createDetails(comparison, side, showSide));
      showSide(side, panel.isConnected);
    },
  });
  setChildren(root, h("div", "viewer-layout", viewer.element, panel));
}

/**
 * @param {ShapeComparison} comparison
 * @param {number} shownSide
 * @param {(side: number) => unknown} onShowSide
 */
function createDetails(comparison, shownSide, onShowSide) {
  const { first, second, relation, scale, deviation, overlap } = comparison;
  const options = [first, second].map((shape, side) => {
    const onchange = () => onShowSide(side);
    const radio = h("input", {
      type: "radio",
      name: "side",
      checked: side === shownSide,
      onchange,
    });
    const link = h("a", { href: getShapePageUrl(shape) }, "Open");
    return h("div", "row", h("label", "switch", radio, `Show ${shape.name}`), link);
  });
  const gradient = h("div", "distance-scale");
  gradient.style.background = `linear-gradient(to right, ${comparison.colors.join(", ")})`;
  const maxText = formatDeviation(comparison.color_range, first);
  const deviationText = `Deviation ${formatDeviation(deviation, first)}`;
  return [
    h("h1", {}, RELATION_TEXTS[relation]),
    h("p", {}, first.unit ? deviationText : `${deviationText}, in the units of the first file`),
    h("p", {}, formatOverlap(overlap)),
    scale !== 1 && h("p", {}, `The second is ${formatNumber(scale)} times the size of the first`),
    h("div", { class: "compared-shapes", role: "radiogroup", "aria-label": "Shown" }, options),
    h("p", "small", "Color shows the distance to the other shape."),
    gradient,
    h("div", "distance-ticks small", h("span", {}, "0"), h("span", {}, maxText)),
    h("div", "row", createLinkButton(buildUrl("/compare", { first: first.key }), "Choose another")),
  ];
}

/**
 * Offer the nearest shapes as the second shape, or those whose name contains the typed text.
 * @param {RouteContext} context
 * @param {string} first
 */
async function renderShapeChooser({ root, params, signal }, first) {
  const name = params.get("name") ?? "";
  const inputAttributes = { type: "search", placeholder: "File name", "aria-label": "File name" };
  const input = h("input", { ...inputAttributes, value: name });
  const onSubmit = () => navigate(buildUrl("/compare", { first, name: input.value || null }));
  const list = h("div", "card-list");
  /** @param {ShapeSummary} shape */
  const createChoice = (shape) =>
    h(
      "article",
      "card",
      h(
        "a",
        { class: "card-link", href: buildUrl("/compare", { first, second: shape.key }) },
        h("span", "tile", createThumbnail(shape)),
        h("span", "name", getBasename(shape.name)),
        h("span", "caption", getDirname(shape.name)),
      ),
    );
  const heading = h("h1");
  await watchData(signal, {
    async load(requestSignal) {
      const nearestQuery = { like: first, top: CHOICE_COUNT, cards: true };
      const [{ shape }, { shapes, cards }] = await Promise.all([
        getJson(`/shapes/${first}`, {}, requestSignal),
        name
          ? getJson("/shapes", { name, limit: CHOICE_COUNT }, requestSignal)
          : getJson("/search", nearestQuery, requestSignal),
      ]);
      return { shape, choices: /** @type {ShapeSummary[]} */ (name ? shapes : cards) };
    },
    render({ shape, choices }) {
      setChildren(heading, `Compare ${getBasename(shape.name)} with…`);
      const emptyNote = h("p", "small", "No shape matches.");
      setChildren(list, choices.length ? choices.map(createChoice) : emptyNote);
    },
  });
  const form = createForm("inline", onSubmit, input, h("button", "button", "Find"));
  setChildren(root, h("div", "toolbar", heading, form), list);
}
