// Interactive 3D viewer with orbit and zoom controls. It shows the thumbnail while loading.

import { createSignalFactory, fetchApi, sleep } from "../api.js";
import { createIconButton, h, setChildren } from "../dom.js";
import { formatSentence } from "../format.js";
import { createThumbnail } from "./shape-card.js";
import { decodeGeometry, ShapeRenderer } from "./shape-renderer.js";

// Matches the thumbnail's camera.
const INITIAL_CAMERA = { azimuth: Math.PI / 6, elevation: Math.PI / 6, zoom: 1 };
const RADIANS_PER_PIXEL = 0.01;
const MIN_ZOOM = 0.3;
const MAX_ZOOM = 30;
/** @type {Record<string, [deltaX: number, deltaY: number, zoomFactor: number]>} */
const KEY_BINDINGS = {
  ArrowLeft: [-20, 0, 1],
  ArrowRight: [20, 0, 1],
  ArrowUp: [0, -20, 1],
  ArrowDown: [0, 20, 1],
  "+": [0, 0, 1.25],
  "=": [0, 0, 1.25],
  "-": [0, 0, 0.8],
};

export class ShapeViewer {
  #canvas = h("canvas", {
    tabindex: 0,
    role: "img",
    "aria-label": "The shape. Arrow keys turn it; plus and minus zoom.",
  });
  #poster = h("div", "poster");
  #hint = h("p", "hint");
  #camera = { ...INITIAL_CAMERA };
  #animationFrameId = 0;
  /** @type {ShapeRenderer | null | undefined} undefined until first use; null without WebGL */
  #renderer;
  #createSignal;

  /** @param {AbortSignal} signal disposes of the viewer when aborted */
  constructor(signal) {
    const controls = h(
      "div",
      "viewer-controls",
      createIconButton("plus", "Zoom in", () => this.#moveCamera(...KEY_BINDINGS["+"])),
      createIconButton("minus", "Zoom out", () => this.#moveCamera(...KEY_BINDINGS["-"])),
      createIconButton("undo", "Reset the view", () => this.#resetCamera()),
    );
    this.element = h("div", "viewer", this.#poster, this.#canvas, controls, this.#hint);
    this.#createSignal = createSignalFactory(signal);
    this.#addEventListeners();
    const resizeObserver = new ResizeObserver(() => this.#scheduleRender());
    resizeObserver.observe(this.element);
    signal.addEventListener("abort", () => {
      resizeObserver.disconnect();
      this.#renderer?.dispose();
    });
  }

  /** @param {ShapeSummary} shape @param {number} debounceMs delay before the geometry request */
  async showShape(shape, debounceMs = 0) {
    this.element.classList.remove("ready");
    setChildren(this.#poster, createThumbnail(shape));
    await this.showGeometry(`/shapes/${shape.key}/geometry`, { color: "true" }, { debounceMs });
  }

  /**
   * Fetch and draw geometry, or show the error. The previous geometry stays until then.
   * @param {string} path under /api; it returns the layout of `encode_viewer_geometry`
   * @param {Record<string, string | number>} params
   * @param {{debounceMs?: number, keepCamera?: boolean}} options
   */
  async showGeometry(path, params = {}, { debounceMs = 0, keepCamera = false } = {}) {
    const signal = this.#createSignal();
    this.#hint.textContent = "";
    try {
      await sleep(debounceMs, signal);
      const response = await fetchApi(path, params, { signal });
      const geometry = await decodeGeometry(await response.arrayBuffer());
      signal.throwIfAborted();
      if (this.#renderer === undefined) {
        const gl = this.#canvas.getContext("webgl2");
        this.#renderer = gl && new ShapeRenderer(gl);
      }
      if (!this.#renderer) throw new Error("enable WebGL in this browser to rotate the shape");
      this.#renderer.loadGeometry(geometry);
      if (keepCamera) this.#scheduleRender();
      else this.#resetCamera();
      this.element.classList.add("ready");
      this.#hint.textContent = "Drag to turn · scroll or pinch to zoom";
    } catch (error) {
      if (signal.aborted) return;
      this.element.classList.remove("ready");
      this.#hint.textContent = formatSentence(/** @type {Error} */ (error).message);
    }
  }

  #addEventListeners() {
    const canvas = this.#canvas;
    /** @type {Map<number, PointerEvent>} the last event of each active pointer, by pointer ID */
    const activePointers = new Map();
    canvas.addEventListener("pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      activePointers.set(event.pointerId, event);
    });
    canvas.addEventListener("lostpointercapture", (event) =>
      activePointers.delete(event.pointerId),
    );
    canvas.addEventListener("pointermove", (event) => {
      const previous = activePointers.get(event.pointerId);
      if (!previous) return;
      const secondPointer = [...activePointers.values()].find((pointer) => pointer !== previous);
      activePointers.set(event.pointerId, event);
      if (secondPointer) {
        const pinchRatio =
          computeDistance(event, secondPointer) / computeDistance(previous, secondPointer);
        this.#moveCamera(0, 0, pinchRatio);
      } else {
        this.#moveCamera(event.clientX - previous.clientX, event.clientY - previous.clientY, 1);
      }
    });
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.#moveCamera(0, 0, Math.exp(-event.deltaY / 500));
    });
    canvas.addEventListener("keydown", (event) => {
      if (!KEY_BINDINGS[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      this.#moveCamera(...KEY_BINDINGS[event.key]);
    });
    canvas.addEventListener("dblclick", () => this.#resetCamera());
  }

  /**
   * @param {number} deltaX in pixels
   * @param {number} deltaY in pixels
   * @param {number} zoomFactor
   */
  #moveCamera(deltaX, deltaY, zoomFactor) {
    const camera = this.#camera;
    // Elevation is not clamped, because the estimated up axis may be inverted.
    camera.azimuth -= deltaX * RADIANS_PER_PIXEL * (Math.cos(camera.elevation) < 0 ? -1 : 1);
    camera.elevation += deltaY * RADIANS_PER_PIXEL;
    camera.zoom = Math.min(Math.max(camera.zoom * zoomFactor, MIN_ZOOM), MAX_ZOOM);
    this.#scheduleRender();
  }

  #resetCamera() {
    this.#camera = { ...INITIAL_CAMERA };
    this.#scheduleRender();
  }

  #scheduleRender() {
    cancelAnimationFrame(this.#animationFrameId);
    this.#animationFrameId = requestAnimationFrame(() => {
      const canvas = this.#canvas;
      const width = Math.round(canvas.clientWidth * devicePixelRatio);
      const height = Math.round(canvas.clientHeight * devicePixelRatio);
      if (canvas.width !== width || canvas.height !== height) {
        Object.assign(canvas, { width, height });
      }
      this.#renderer?.render(this.#camera);
    });
  }
}

/**
 * Return the distance between two pointers in pixels, or 1 if they coincide.
 * @param {PointerEvent} first
 * @param {PointerEvent} second
 */
function computeDistance(first, second) {
  return Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY) || 1;
}
