// Display formatting for numbers, paths and messages.

const COMPACT_FORMAT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const PRECISE_FORMAT = new Intl.NumberFormat("en", { maximumSignificantDigits: 5 });
const BYTE_UNITS = ["bytes", "kB", "MB", "GB", "TB"];

/** @param {number} value */
export const formatNumber = (value) => value.toLocaleString("en");

/**
 * Format as "1 shape" or "2 shapes".
 * @param {number} count
 * @param {string} noun
 */
export const formatCount = (count, noun) =>
  `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} fraction */
export const formatPercent = (fraction) => `${Math.round(fraction * 100)}%`;

/** @param {string} path */
export const getBasename = (path) => path.slice(path.lastIndexOf("/") + 1);

/** @param {string} path */
export const getDirname = (path) => path.slice(0, Math.max(path.lastIndexOf("/"), 0));

/** @param {string} label the empty string means that no category applies */
export const formatLabel = (label) => label || "None fits";

/**
 * Format `distance`, or an upper bound if it is within the rounding error of `referenceShape`.
 * @param {number} distance
 * @param {ShapeSummary} referenceShape
 */
export function formatDeviation(distance, referenceShape) {
  const resolution = 10 ** Math.floor(Math.log10(referenceShape.size[0]) - 4);
  const text =
    distance < resolution
      ? `under ${COMPACT_FORMAT.format(resolution)}`
      : COMPACT_FORMAT.format(distance);
  return text + (referenceShape.in_millimetres ? " mm" : "");
}

/**
 * Format the extents along X, Y and Z, as in "40 × 20 × 10 mm".
 * @param {ShapeSummary} shape
 */
export function formatExtents(shape, { precise = false } = {}) {
  const extents = shape.extents.map((precise ? PRECISE_FORMAT : COMPACT_FORMAT).format);
  return extents.join(" × ") + (shape.unit ? ` ${shape.unit}` : "");
}

/**
 * Format the file format and face count, as in "STL · 12 faces".
 * @param {ShapeSummary} shape
 */
export function formatGeometrySummary({ format, faces }) {
  const geometry = faces === 0 ? "point cloud" : faces && formatCount(faces, "face");
  return [format.toUpperCase(), geometry].filter(Boolean).join(" · ");
}

/** @param {number} byteCount */
export function formatBytes(byteCount) {
  const exponent = Math.min(Math.floor(Math.log10(byteCount || 1) / 3), BYTE_UNITS.length - 1);
  return `${COMPACT_FORMAT.format(byteCount / 1000 ** exponent)} ${BYTE_UNITS[exponent]}`;
}

/**
 * Capitalize `message`, unless it starts with a file name, and end it with a period.
 * Backticks, which quote a literal in a terminal, become quotation marks.
 * @param {string} message
 */
export function formatSentence(message) {
  const quoted = message.replaceAll(/(?<!\S)`([^`\n]+)`/g, "“$1”");
  const text = /^[a-z]+ /.test(quoted) ? quoted[0].toUpperCase() + quoted.slice(1) : quoted;
  return /[.!?]$/.test(text) ? text : `${text}.`;
}
