// The duplicate review page: verified duplicate groups, and the choice of the file to retain.

import { buildUrl, getJson, sleep } from "../api.js";
import { createThumbnail, getShapePageUrl } from "../components/shape-card.js";
import {
  createErrorView,
  createLoadingView,
  createNotice,
  createStateView,
} from "../components/state-views.js";
import { sendUndoableChange } from "../components/undo-toast.js";
import {
  createButton,
  createIcon,
  createLinkButton,
  h,
  setChildren,
  setChildrenPreservingFocus,
} from "../dom.js";
import {
  formatBytes,
  formatCount,
  formatDeviation,
  formatExtents,
  formatGeometrySummary,
  formatNumber,
  getBasename,
  getDirname,
} from "../format.js";
import { watchData } from "../live-data.js";
import { navigate, renderRoute, setTitle } from "../router.js";
import { isIndexing } from "../status.js";

/** @typedef {{related: boolean, unreviewed: boolean}} GroupFilters */
/** @typedef {Record<"keep" | "keepAll" | "clear", (key: string) => unknown>} ReviewActions */

const PAGE_SIZE = 20;
const POLL_INTERVAL_MS = 500;

/** @param {import("../router.js").RouteContext} context */
export async function renderDuplicatesPage({ root, params, signal }) {
  setTitle("Duplicates");
  const filters = { related: params.has("related"), unreviewed: params.has("unreviewed") };
  const { related, unreviewed } = filters;
  const pageNumber = Math.max(Math.floor(Number(params.get("page"))) || 1, 1);
  const query = { ...filters, offset: (pageNumber - 1) * PAGE_SIZE, limit: PAGE_SIZE };
  const [summary, notices, groupList] = [h("span", "count"), h("div"), h("div")];
  const csvUrl = buildUrl("/api/duplicates.csv", { related });
  const exportLink = createLinkButton(csvUrl, createIcon("download"), "Export CSV");
  exportLink.download = "";
  /** @param {keyof GroupFilters} name @param {string} text */
  const createFilterSwitch = (name, text) => {
    const onchange = () => navigate(buildPageUrl({ ...filters, [name]: !filters[name] }));
    const checkbox = h("input", { type: "checkbox", checked: filters[name], onchange });
    return h("label", "switch", checkbox, text);
  };
  const toolbar = h(
    "div",
    "toolbar",
    h("div", "title", h("h1", {}, "Duplicates"), summary),
    h(
      "div",
      "row",
      createFilterSwitch("unreviewed", "Unreviewed only"),
      createFilterSwitch("related", "Scaled and mirrored too"),
      exportLink,
      createLinkButton("/cleanup", "Clean up"),
    ),
  );
  /** @type {ReviewActions} */
  const actions = {
    keep: (key) => sendChoice("Keeper chosen", "PUT", "keeper", key),
    keepAll: (key) => sendChoice("Keeping all", "PUT", "keep-all", key),
    clear: (key) => sendChoice("Choice cleared", "DELETE", "keeper", key),
  };
  /** @type {DuplicateGroupPage} */
  let lastResult;
  let lastRenderKey = "";
  let isPolling = false;

  /** @param {DuplicateGroupPage} result */
  function render(result) {
    lastResult = result;
    const { stage, done, total, problem: errorMessage } = result.activity;
    const progressSuffix = total ? `: ${formatNumber(done)} of ${formatNumber(total)}` : "…";
    const progressText = `Comparing shapes${progressSuffix}`;
    const statistics = [
      formatCount(result.total, "group"),
      `${formatNumber(result.reviewed)} reviewed`,
      `${formatBytes(result.freeable)} in spare copies`,
      result.remeshed > 0 && `${formatBytes(result.remeshed)} more in remeshed copies`,
    ];
    setChildren(summary, result.total > 0 && statistics.filter(Boolean).join(" · "));
    exportLink.hidden = stage !== "Done" || !result.total;
    const listedCount = result.total - (unreviewed ? result.reviewed : 0);
    setChildren(
      notices,
      errorMessage && createErrorView(new Error(errorMessage), renderRoute),
      isRunning(result) && (result.total ? createNotice : createLoadingView)(progressText),
      isIndexing() &&
        createNotice("The library is still being indexed, so more copies may turn up."),
      result.unchecked.length > 0 && createUncheckedNotice(result.unchecked),
      !(isRunning(result) || errorMessage || listedCount) && createEmptyView(filters, result.total),
    );
    const renderKey = JSON.stringify([result.groups, listedCount]);
    if (renderKey === lastRenderKey) return;
    lastRenderKey = renderKey;
    const panels = result.groups.map((group) => createGroupPanel(group, actions));
    setChildrenPreservingFocus(
      groupList,
      listedCount > 0 && [
        createIntroduction(),
        h("div", "duplicate-groups", panels),
        createPagination(pageNumber, listedCount, filters),
      ],
    );
  }

  /**
   * @param {string} toastText
   * @param {string} method
   * @param {string} resource
   * @param {string} key
   */
  async function sendChoice(toastText, method, resource, key) {
    try {
      const fields = { key, related };
      const params = method === "DELETE" ? fields : {};
      await sendUndoableChange(toastText, method, `/duplicates/${resource}`, fields, params);
      await reload();
    } catch (error) {
      lastRenderKey = ""; // resets the radio button
      render(lastResult);
      throw error;
    }
  }

  async function pollUntilFinished() {
    if (isPolling) return;
    isPolling = true;
    try {
      while (isRunning(lastResult)) {
        await sleep(POLL_INTERVAL_MS, signal);
        await reload();
      }
    } finally {
      isPolling = false;
    }
  }

  const reload = await watchData(signal, {
    load: (loadSignal) => getJson("/duplicates", query, loadSignal),
    render: (result) => {
      render(result);
      pollUntilFinished();
    },
  });
  setChildren(root, toolbar, notices, groupList);
}

/** @param {DuplicateGroupPage} result */
const isRunning = ({ activity }) => !["Done", "Failed"].includes(activity.stage);

/** @param {GroupFilters} filters @param {number} [page] */
function buildPageUrl({ related, unreviewed }, page) {
  return buildUrl("/duplicates", {
    related: related || null,
    unreviewed: unreviewed || null,
    page,
  });
}

/** @param {string[]} errorMessages */
function createUncheckedNotice(errorMessages) {
  const heading = `${formatCount(errorMessages.length, "file")} could not be checked:`;
  return createNotice([heading, ...errorMessages.slice(0, 3)].join("\n"));
}

function createIntroduction() {
  const text = "Each file was compared, surface to surface, with the keeper of its group.";
  return h("p", "lead", `${text} Nothing is deleted here.`);
}

/** @param {DuplicateGroup} group @param {ReviewActions} actions */
function createGroupPanel(group, actions) {
  const { number, members, chosen } = group;
  const keeper = members.find((member) => !member.relation) ?? members[0];
  const { key } = keeper.shape;
  // Whichever of these buttons is shown takes over the focus from the other.
  const toggleAttributes = { "data-focus-key": `group ${number}` };
  const keepText = chosen ? "Confirm the choice" : "Keep the suggested one";
  const keepsAll = members.every((member) => member.is_chosen || member.is_link);
  const controls = h(
    "div",
    "row",
    group.is_reviewed
      ? h("span", "reviewed", createIcon("check"), "Reviewed")
      : createButton(keepText, () => actions.keep(key), toggleAttributes),
    !keepsAll && createButton("Keep all", () => actions.keepAll(key), toggleAttributes),
    chosen && createButton("Clear", () => actions.clear(key), toggleAttributes),
  );
  const title = h(
    "div",
    "title",
    h("h2", {}, `Group ${formatNumber(number)}`),
    h("span", "count", formatCount(members.length, "file")),
  );
  const cards = members.map((member) => createMemberCard(member, keeper, number, actions.keep));
  return h(
    "section",
    { class: "panel duplicate-group", "aria-label": `Group ${number}` },
    h("div", "toolbar", title, controls),
    h("div", { class: "members", role: "radiogroup", "aria-label": "The one to keep" }, cards),
  );
}

/**
 * @param {DuplicateMember} member
 * @param {DuplicateMember} keeper
 * @param {number} groupNumber
 * @param {(key: string) => unknown} onRetain
 */
function createMemberCard(member, keeper, groupNumber, onRetain) {
  const { shape, relation, is_chosen: isChosen } = member;
  const radio = h("input", {
    type: "radio",
    name: `group ${groupNumber}`,
    checked: isChosen && member === keeper,
    disabled: member.is_link,
    "aria-label": `Keep ${shape.name}`,
    "data-focus-key": shape.key,
    onchange: () => onRetain(shape.key),
  });
  const radioText = isChosen ? "Keeping this one" : member.is_link ? "A link" : "Keep this one";
  const retentionControl = h("span", "retention-control", radio, radioText);
  return h(
    "div",
    "member",
    h("label", {}, h("span", "tile", createThumbnail(shape)), retentionControl),
    h(
      "a",
      { class: "name", href: getShapePageUrl(shape), title: shape.name },
      getBasename(shape.name),
    ),
    h("span", { class: "caption", title: shape.name }, getDirname(shape.name) || "Top folder"),
    h("span", `relation ${relation ?? ""}`, relation ?? (isChosen ? "keeper" : "suggested")),
    relation && h("span", "small", `Deviation ${formatDeviation(member.deviation, keeper.shape)}`),
    h("span", "small", formatExtents(shape)),
    h("span", "small", `${formatGeometrySummary(shape)} · ${formatBytes(member.bytes)}`),
    member.freeable > 0 && h("span", "small freeable", "Can be freed"),
    member.notes.map((note) => h("span", "small member-note", note)),
  );
}

/** @param {number} pageNumber @param {number} groupCount @param {GroupFilters} filters */
function createPagination(pageNumber, groupCount, filters) {
  const pageCount = Math.ceil(groupCount / PAGE_SIZE);
  /** @param {number} page @param {string} text */
  const createPageLink = (page, text) => createLinkButton(buildPageUrl(filters, page), text);
  const positionText = `Page ${formatNumber(pageNumber)} of ${formatNumber(pageCount)}`;
  return h(
    "div",
    "row centered",
    pageNumber > 1 && createPageLink(Math.min(pageNumber - 1, pageCount), "Previous"),
    pageCount > 1 && h("span", "count", positionText),
    pageNumber < pageCount && createPageLink(pageNumber + 1, "Next"),
  );
}

/** @param {GroupFilters} filters @param {number} groupCount */
function createEmptyView({ related }, groupCount) {
  if (groupCount) return createStateView("check", "All reviewed", "Every group has a keeper.");
  const action =
    !related && createLinkButton("/duplicates?related=true", "Look for scaled and mirrored ones");
  return createStateView("check", "No duplicates", "No two files hold the same shape.", action);
}
