// Keeps the last dropped files in IndexedDB, so that their results can be recomputed after a
// reload. If the browser refuses to store them, they stay only in this tab's memory.

const STORE_NAME = "files";
const MAX_DROP_COUNT = 5;
const MAX_AGE_MS = 24 * 3600 * 1000;

/** @type {Map<number, File[]>} by the time of the drop, which is its ID */
const filesById = new Map();
const databasePromise = openDatabase().catch(() => null);

/**
 * Store the `files` of one drop, and return their ID.
 * @param {File[]} files
 */
export function saveFiles(files) {
  const id = Date.now();
  filesById.set(id, files);
  for (const oldId of [...filesById.keys()].slice(0, -MAX_DROP_COUNT)) filesById.delete(oldId);
  writeFiles(id, files).catch(() => {});
  return id;
}

/**
 * Resolve to the files with `id`, or to undefined if they are no longer stored.
 * @param {number | undefined} id
 * @returns {Promise<File[] | undefined>}
 */
export async function loadFiles(id) {
  if (id === undefined) return undefined;
  if (filesById.has(id)) return filesById.get(id);
  const store = (await databasePromise)?.transaction(STORE_NAME).objectStore(STORE_NAME);
  return store && waitForRequest(store.get(id)).catch(() => undefined);
}

/** @param {number} id @param {File[]} files */
async function writeFiles(id, files) {
  // A File only refers to the disk, and is unreadable once its file changes. Store copies.
  const copies = await Promise.all(
    files.map(async (file) => new File([await file.arrayBuffer()], file.name)),
  );
  const transaction = (await databasePromise)?.transaction(STORE_NAME, "readwrite");
  const store = transaction?.objectStore(STORE_NAME);
  if (!store) return;
  store.put(copies, id);
  const ids = await waitForRequest(store.getAllKeys());
  for (const oldId of ids.slice(0, -MAX_DROP_COUNT)) store.delete(oldId);
  transaction?.addEventListener("complete", () => filesById.delete(id));
}

/** Open the database, and delete the files that are older than `MAX_AGE_MS`. */
async function openDatabase() {
  const request = indexedDB.open("gluon-car", 1);
  request.addEventListener("upgradeneeded", () => request.result.createObjectStore(STORE_NAME));
  const database = await waitForRequest(request);
  const expiredIds = IDBKeyRange.upperBound(Date.now() - MAX_AGE_MS);
  database.transaction(STORE_NAME, "readwrite").objectStore(STORE_NAME).delete(expiredIds);
  return database;
}

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
function waitForRequest(request) {
  return new Promise((resolve, reject) => {
    request.addEventListener("success", () => resolve(request.result));
    request.addEventListener("error", () => reject(request.error));
  });
}
