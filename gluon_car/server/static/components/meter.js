// A horizontal bar that displays a probability.

import { h } from "../dom.js";

/** @param {number} fraction the filled part, from 0 to 1 */
export function createMeter(fraction) {
  const meter = h("span", "meter");
  meter.style.setProperty("--fraction", `${fraction}`);
  return meter;
}
