// Combines the files of one drop into the single file that is uploaded.

// A query is matched by its geometry, so materials and textures are not uploaded.
const COMPANION_PATTERN = /\.(bin|mtl|png|jpe?g|webp|tga|bmp|ktx2?)$/i;

/**
 * Resolve to the one shape or image among `files`. A glTF gets its buffer files embedded.
 * Rejects with a message for the user if that is ambiguous, incomplete or over `maxBytes`.
 * @param {File[]} files
 * @param {number} maxBytes
 */
export async function combineQueryFiles(files, maxBytes) {
  const mainFiles = files.length > 1 ? files.filter((f) => !COMPANION_PATTERN.test(f.name)) : files;
  if (mainFiles.length !== 1) {
    throw new Error("drop or paste one file at a time, or a .gltf together with its .bin");
  }
  /** @param {File} file */
  function requireSizeLimit(file) {
    if (file.size <= maxBytes) return file;
    const limit = `${maxBytes / 2 ** 20} MiB`;
    throw new Error(`${file.name} is over the upload limit of ${limit}; use the command line`);
  }
  const file = requireSizeLimit(mainFiles[0]);
  if (!/\.gltf$/i.test(file.name)) return file;
  const gltf = await file
    .text()
    .then(JSON.parse)
    .catch(() => null);
  if (!Array.isArray(gltf?.buffers)) return file; // the server reports what is wrong with it
  for (const buffer of gltf.buffers) {
    if (typeof buffer?.uri !== "string" || buffer.uri.startsWith("data:")) continue;
    const names = listPossibleNames(buffer.uri);
    const bufferFile = files.find(({ name }) => names.includes(name.normalize()));
    if (!bufferFile) throw new Error(`${file.name} needs ${names[0]}; drop the two together`);
    buffer.uri = await readAsDataUrl(requireSizeLimit(bufferFile));
  }
  return requireSizeLimit(new File([JSON.stringify(gltf)], file.name));
}

/**
 * Return the file name in `uri`, decoded and as written: some exporters do not percent-encode.
 * @param {string} uri
 */
function listPossibleNames(uri) {
  const decodedUri = new URLSearchParams(`=${uri.replace(/[+&]/g, encodeURIComponent)}`).get("");
  return [decodedUri ?? uri, uri].map((path) => path.replace(/^.*[/\\]/, "").normalize());
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(`${reader.result}`));
    reader.addEventListener("error", () => reject(new Error(`cannot read ${file.name}`)));
    reader.readAsDataURL(new Blob([file], { type: "application/octet-stream" }));
  });
}
