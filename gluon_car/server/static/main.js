// Entry point: renders the app shell, waits for the server status and starts the router.

import { ApiError, isAbortError } from "./api.js";
import { renderAppShell } from "./app-shell.js";
import { showErrorToast } from "./components/toast.js";
import { renderClassifyPage } from "./pages/classify.js";
import { renderCleanupPage } from "./pages/cleanup.js";
import { renderComparePage } from "./pages/compare.js";
import { renderDuplicatesPage } from "./pages/duplicates.js";
import { renderLabelingPage } from "./pages/labeling.js";
import { renderLibraryPage } from "./pages/library.js";
import { renderSearchPage } from "./pages/search.js";
import { renderShapePage } from "./pages/shape.js";
import { renderSkippedFilesPage } from "./pages/skipped-files.js";
import { startRouter } from "./router.js";
import { refreshStatus, statusLoaded } from "./status.js";

// Default error handler for user actions, such as saving a label.
addEventListener("unhandledrejection", (event) => {
  if (isAbortError(event.reason) || event.reason instanceof ApiError) event.preventDefault();
  if (!isAbortError(event.reason)) showErrorToast(event.reason.message);
});

renderAppShell();
refreshStatus();
await statusLoaded;
startRouter({
  "": renderLibraryPage,
  classify: renderClassifyPage,
  cleanup: renderCleanupPage,
  compare: renderComparePage,
  duplicates: renderDuplicatesPage,
  search: renderSearchPage,
  shape: renderShapePage,
  skipped: renderSkippedFilesPage,
  sort: renderLabelingPage,
});
