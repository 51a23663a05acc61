// DOM helpers. Strings are inserted only as text nodes, so file names cannot inject HTML.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * Create an HTML element, in the hyperscript convention.
 * An `on...` attribute adds an event listener. False, null and undefined attributes are omitted.
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {string | Record<string, unknown>} attributes a string is shorthand for `class`
 * @param {(Child | Child[])[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  const attributeMap = typeof attributes === "string" ? { class: attributes || null } : attributes;
  for (const [name, value] of Object.entries(attributeMap)) {
    if (name.startsWith("on")) {
      element.addEventListener(name.slice(2), /** @type {EventListener} */ (value));
    } else if (value !== false && value !== null && value !== undefined) {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
  return setChildren(element, ...children);
}

/**
 * Replace the children of `element`, skipping falsy ones, and return it.
 * @template {Element} E
 * @param {E} element
 * @param {(Child | Child[])[]} children
 */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat().flatMap((child) => child || []));
  return element;
}

/**
 * Replace the children of `element`, and refocus the control with the same focus key.
 * @param {Element} element
 * @param {(Child | Child[])[]} children
 */
export function setChildrenPreservingFocus(element, ...children) {
  const focusKey = getFocusKey(element);
  setChildren(element, ...children);
  restoreFocus(element, focusKey);
}

/**
 * Return the `data-focus-key`, or else the `href`, of the focused element if it is in `container`.
 * @param {Element} container
 */
export function getFocusKey(container) {
  const element = container.contains(document.activeElement) ? document.activeElement : null;
  return element?.getAttribute("data-focus-key") ?? element?.getAttribute("href") ?? null;
}

/** @param {Element} container @param {string | null} focusKey from `getFocusKey` */
export function restoreFocus(container, focusKey) {
  if (!focusKey) return;
  const value = `"${CSS.escape(focusKey)}"`;
  const target = container.querySelector(`[data-focus-key=${value}], a[href=${value}]`);
  if (target instanceof HTMLElement) target.focus({ preventScroll: true });
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Node[]} children
 */
export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  return setChildren(element, children);
}

/** @param {string} iconId an element ID in icons.svg */
export function createIcon(iconId) {
  const attributes = { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" };
  const reference = createSvgElement("use", { href: `/static/icons.svg#${iconId}` });
  return createSvgElement("svg", attributes, reference);
}

/**
 * @param {string} iconId
 * @param {string} title
 * @param {() => unknown} onclick
 */
export function createIconButton(iconId, title, onclick) {
  const attributes = { type: "button", class: "icon-button", title, "aria-label": title, onclick };
  return h("button", attributes, createIcon(iconId));
}

/**
 * @param {Child | Child[]} content
 * @param {() => unknown} onclick
 * @param {Record<string, unknown>} attributes
 */
export function createButton(content, onclick, attributes = {}) {
  return h("button", { type: "button", class: "button", onclick, ...attributes }, content);
}

/**
 * Create a link that is styled as a button.
 * @param {string} href
 * @param {Child[]} content
 */
export const createLinkButton = (href, ...content) => h("a", { class: "button", href }, content);

/**
 * @param {string} className
 * @param {() => unknown} onSubmit
 * @param {(Child | Child[])[]} children
 */
export function createForm(className, onSubmit, ...children) {
  const form = h("form", className, ...children);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    onSubmit();
  });
  return form;
}

/**
 * Return whether `event` targets a text field, select or dialog, where shortcuts are disabled.
 * @param {KeyboardEvent} event
 */
export function isTextInputEvent({ target }) {
  const selector = "input:not([type=checkbox], [type=radio]), select, dialog";
  return target instanceof Element && target.closest(selector) !== null;
}

/** @param {string} selector must match an element of index.html */
export function getStaticElement(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}
