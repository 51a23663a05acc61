// The UI shared by every page: navigation tabs, search box, indexing status and error banner.

import { buildUrl, sendJson } from "./api.js";
import { installFileDropHandlers, openFilePicker } from "./components/file-input.js";
import {
  createButton,
  createForm,
  createIcon,
  createIconButton,
  getStaticElement,
  h,
  isTextInputEvent,
  setChildren,
} from "./dom.js";
import { formatCount, formatNumber, formatSentence } from "./format.js";
import { navigate } from "./router.js";
import { isIndexing, onStatusChange, serverStatus, statusError } from "./status.js";

const TABS = [
  { href: "/", title: "Library", iconId: "library" },
  { href: "/duplicates", title: "Duplicates", iconId: "copy" },
  { href: "/sort", title: "Sort", iconId: "label" },
  { href: "/classify", title: "Classify", iconId: "cube" },
];

export function renderAppShell() {
  const tabs = TABS.map(({ href, title, iconId }) => h("a", { href }, createIcon(iconId), title));
  const indexStatus = h("div", "index-status");
  const logo = h("img", { src: "/static/icon.svg", alt: "" });
  setChildren(
    getStaticElement("header"),
    h("a", { class: "brand", href: "/", "aria-label": "gluon-car" }, logo, h("b", {}, "gluon-car")),
    h("nav", { "aria-label": "Screens" }, tabs),
    createSearchBox(),
    indexStatus,
    createThemeToggle(),
  );
  addEventListener("routechange", () => {
    for (const tab of tabs) tab.ariaCurrent = tab.pathname === location.pathname ? "page" : null;
  });
  let renderedBannerHtml = "";
  onStatusChange(() => {
    setChildren(indexStatus, statusError ? [] : createIndexStatus());
    const banner = createErrorBanner();
    const bannerHtml = banner?.outerHTML ?? "";
    if (bannerHtml !== renderedBannerHtml) setChildren(getStaticElement("#error-banner"), banner);
    renderedBannerHtml = bannerHtml;
  });
  installFileDropHandlers();
}

function createSearchBox() {
  const input = h("input", {
    type: "search",
    name: "text",
    placeholder: innerWidth < 480 ? "Describe a shape" : "Describe a shape, or drop a file",
    "aria-label": "Search by words",
    autocomplete: "off",
    maxlength: 1000,
  });
  addEventListener("routechange", () => {
    input.value = new URLSearchParams(location.search).get("text") ?? "";
  });
  /** @type {Element | null} Escape returns the focus to it. */
  let previousFocus = null;
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || isTextInputEvent(event)) return;
    event.preventDefault();
    previousFocus = document.activeElement;
    input.focus({ preventScroll: true });
    input.select();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !(previousFocus instanceof HTMLElement)) return;
    input.blur();
    previousFocus.focus({ preventScroll: true });
  });
  const form = createForm(
    "search-box",
    () => navigate(buildUrl("/search", { text: input.value.trim() || null })),
    createIcon("search"),
    input,
    h("kbd", {}, "/"),
    createIconButton("upload", "Search by a mesh, a scan or a picture", () =>
      openFilePicker("/search"),
    ),
  );
  form.role = "search";
  return form;
}

function createIndexStatus() {
  const { stage, done, total } = serverStatus.activity;
  if (!isIndexing()) {
    const title = stage === "Watching" ? "Changes to the folder are picked up" : "Not updating";
    const dot = h("span", `status-dot ${stage.toLowerCase()}`);
    return h(
      "span",
      { class: "status-idle", title },
      dot,
      formatCount(serverStatus.shapes, "shape"),
    );
  }
  const text = total ? `${stage} ${formatNumber(done)} of ${formatNumber(total)}` : `${stage}…`;
  const attributes = { "aria-label": stage, max: total || 1, value: total ? done : null };
  return h("span", "status-busy", text, h("progress", attributes));
}

/** Return a banner for a failed status request, a failed update or missing files, or null. */
function createErrorBanner() {
  /** @param {import("./dom.js").Child[]} content */
  const createBanner = (...content) => h("div", "notice warning", createIcon("warning"), content);
  if (statusError) return createBanner(h("p", {}, formatSentence(statusError.message)));
  const { problem, missing: missingCount, can_prune: canPrune } = serverStatus.activity;
  if (!problem && !missingCount) return null;
  /** @param {boolean} prune */
  const updateIndex = (prune) => sendJson("POST", "/update", { prune });
  const [heading, text] = problem
    ? ["The index is not up to date. ", formatSentence(problem)]
    : [
        `${formatCount(missingCount, "file")} ${missingCount === 1 ? "is" : "are"} missing. `,
        "Check that the drive is connected. Their entries and labels are kept meanwhile.",
      ];
  return createBanner(
    h("p", {}, h("b", {}, heading), text),
    problem && createButton("Try again", () => updateIndex(false)),
    canPrune && createButton("Drop them from the index", () => updateIndex(true)),
  );
}

function createThemeToggle() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const applyTheme = () => {
    document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";
  };
  applyTheme();
  // Toggling back to the system theme removes the override, so later system changes apply.
  return createIconButton("theme", "Switch between light and dark", () => {
    const [systemTheme, oppositeTheme] = prefersDark.matches
      ? ["dark", "light"]
      : ["light", "dark"];
    const currentTheme = localStorage.getItem("theme") ?? systemTheme;
    if (currentTheme === systemTheme) localStorage.setItem("theme", oppositeTheme);
    else localStorage.removeItem("theme");
    applyTheme();
  });
}
