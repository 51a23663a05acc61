// The cleanup page (/cleanup): the plan, with buttons or commands that apply and undo it.

import { getJson, sendJson, sleep } from "../api.js";
import { createLoadingView, createNotice, createStateView } from "../components/state-views.js";
import { showToast } from "../components/toast.js";
import { createButton, createLinkButton, h, setChildren } from "../dom.js";
import { formatBytes, formatCount, formatSentence } from "../format.js";
import { watchData } from "../live-data.js";
import { setTitle } from "../router.js";

const POLL_INTERVAL_MS = 500;
const PAGE_ROW_COUNT = 500;
const REASON_TEXTS = {
  "same directory": "Its keeper is beside it",
  reviewed: "You chose its keeper",
  "copied directory": "Its whole directory is a copy",
  dependency: "Only files that move use it",
};

/** @param {import("../router.js").RouteContext} context */
export async function renderCleanupPage({ root, signal }) {
  setTitle("Clean up");
  const failures = h("div");
  const content = h("div", {}, createLoadingView("Comparing the shapes…"));
  setChildren(root, h("div", "cleanup", failures, content));

  /** @param {AbortSignal} requestSignal @returns {Promise<CleanupPlan>} */
  async function loadPlan(requestSignal) {
    while (true) {
      /** @type {CleanupPlan} */
      const plan = await getJson("/cleanup", {}, requestSignal);
      if (["Done", "Failed"].includes(plan.activity.stage)) return plan;
      await sleep(POLL_INTERVAL_MS, requestSignal);
    }
  }

  /** @param {"apply" | "undo"} action @param {string} id */
  async function runAction(action, id) {
    content.inert = true; // a second click must not undo an earlier cleanup too
    try {
      /** @type {CleanupOutcome} */
      const { moved, failed } = await sendJson("POST", `/cleanup/${action}`, { id });
      const countText = formatCount(moved, "file");
      showToast(action === "apply" ? `Moved ${countText} to the trash` : `Restored ${countText}`);
      setChildren(failures, createUnmovedSection("Not moved", failed));
    } finally {
      await reload();
      content.inert = false;
    }
  }

  /** @param {CleanupPlan} plan */
  function renderPlan(plan) {
    const { moves, trashed, allowed } = plan;
    const canApply = moves.length > 0 || plan.interrupted;
    const countText = formatCount(moves.length, "file");
    const byteCount = moves.reduce((sum, move) => sum + move.bytes, 0);
    const applyText = moves.length ? `Move ${countText} to the trash` : "Finish the cleanup";
    const undoText = `Restore ${formatCount(trashed ?? 0, "file")}`;
    const summary = h("span", "count", `${countText} · ${formatBytes(byteCount)}`);
    const actions = [
      createLinkButton("/duplicates", "Review duplicates"),
      allowed && trashed !== null && createButton(undoText, () => runAction("undo", plan.id)),
      allowed &&
        canApply &&
        createButton(applyText, () => runAction("apply", plan.id), { class: "button primary" }),
    ];
    const moveRows = moves.map((move) => [
      move.path,
      move.keeper ?? "",
      REASON_TEXTS[move.reason],
      formatBytes(move.bytes),
    ]);
    setChildren(
      content,
      h(
        "div",
        "toolbar",
        h("div", "title", h("h1", {}, "Clean up"), summary),
        h("div", "row", actions),
      ),
      plan.activity.problem && createNotice(formatSentence(plan.activity.problem)),
      plan.interrupted &&
        createNotice("The last cleanup was interrupted. It can be finished or undone."),
      h("p", "small", `Nothing is deleted: files move to ${plan.trash}, and can be restored.`),
      !allowed && canApply && createCommandView("To move them, run", plan.apply_command),
      !allowed &&
        trashed !== null &&
        createCommandView("To undo the last cleanup, run", plan.undo_command),
      moves.length
        ? createTable(["File", "Keeper", "Why", "Size"], moveRows)
        : createStateView("check", "Nothing to move", ""),
      createUnmovedSection("Copies that stay", plan.kept),
    );
  }

  const reload = await watchData(signal, { load: loadPlan, render: renderPlan });
}

/** @param {string} text @param {string} command */
const createCommandView = (text, command) => h("p", "command", text, h("code", {}, command));

/** @param {string} title @param {UnmovedFile[]} files */
function createUnmovedSection(title, files) {
  const rows = files.map(({ path, cause }) => [path, formatSentence(cause)]);
  const heading = h("h2", "section-heading", title);
  return rows.length > 0 && h("section", {}, heading, createTable(["File", "Why"], rows));
}

/** @param {string[]} headings @param {string[][]} rows */
function createTable(headings, rows) {
  /** @param {"th" | "td"} tag @param {string[]} cells */
  const createRow = (tag, cells) => h("tr", {}, ...cells.map((cell) => h(tag, {}, cell)));
  const body = h("tbody");
  const showMoreRows = () => {
    const nextRows = rows.slice(body.rows.length, body.rows.length + PAGE_ROW_COUNT);
    body.append(...nextRows.map((cells) => createRow("td", cells)));
    if (body.rows.length === rows.length) moreButton.remove();
  };
  const moreButton = createButton("Show more", showMoreRows);
  const table = h("table", {}, h("thead", {}, createRow("th", headings)), body);
  const element = h("div", "panel", table, moreButton);
  showMoreRows();
  return element;
}
