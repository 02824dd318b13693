// The small parts that every page is made of. widgets.css styles them.

/** @import {Child, Props} from "./dom.js" */
import { h } from "./dom.js";
import { percent } from "./format.js";

/** From here on a buffer's gauge takes the colour of backpressure. */
const NEARLY_FULL = 0.8;

/** A state in its colour, and always in words too. @param {string} state */
export const badge = (state) => h("span", { class: "badge", "data-state": state }, state);

/**
 * @param {string} text
 * @param {"warning"} [kind]
 */
export const tag = (text, kind) => h("span", { class: kind ? `tag ${kind}` : "tag" }, text);

/**
 * Buttons of which one is pressed.
 * @template {string} Option
 * @param {Option[]} options
 * @param {string} chosen
 * @param {(option: Option) => void} choose
 */
export function choice(options, chosen, choose) {
  const buttons = options.map((option) => {
    const pressed = String(option === chosen);
    return h("button", { "aria-pressed": pressed, onclick: () => choose(option) }, option);
  });
  return h("div", { key: options.join(), class: "switch" }, buttons);
}

/**
 * @param {string} label
 * @param {string} value
 * @param {(text: string) => void} change
 */
export function searchBox(label, value, change) {
  /** @param {Event} event */
  const oninput = (event) => change(/** @type {HTMLInputElement} */ (event.target).value);
  const names = { placeholder: label, "aria-label": label };
  return h("input", { type: "search", maxlength: 500, value, oninput, ...names });
}

/** Scrolls to a part of the page, and has the keyboard go on from there. @param {string} selector */
export function reveal(selector) {
  const element = document.querySelector(selector);
  if (!(element instanceof HTMLElement)) return;
  element.tabIndex = -1;
  element.focus({ preventScroll: true });
  const { top, height } = element.getBoundingClientRect();
  const isInView = top > 0 && top + Math.min(height, innerHeight / 2) <= innerHeight;
  if (!isInView) element.scrollIntoView({ block: height > innerHeight / 2 ? "start" : "center" });
}

/**
 * A bar with its reading beside it. A buffer may pass its limit by a page; the bar stops at full.
 * @param {string} label Its name for a screen reader.
 * @param {number} share
 * @param {{text?: string, peak?: number, warns?: boolean}} [options]
 */
export function gauge(label, share, { text, peak = 0, warns = true } = {}) {
  const shown = Math.min(1, share);
  const meter = {
    class: "track",
    role: "meter",
    "aria-label": label,
    "aria-valuenow": Math.round(shown * 100),
    "data-full": warns && share >= NEARLY_FULL,
    "--share": shown,
    "--peak": Math.min(1, peak),
  };
  const reading = h("span", { class: "reading" }, text ?? percent(shown));
  return h("span", { class: "gauge" }, h("span", meter), reading);
}

/**
 * @template Row
 * @typedef {[title: string, className: string, cell: (row: Row) => Child]} Column
 */

/**
 * @template Row
 * @param {Column<Row>[]} columns
 * @param {Row[]} rows
 * @param {(row: Row, index: number) => Props} propsOf Of a row, with its `key`.
 */
export function table(columns, rows, propsOf) {
  const titles = columns.map(([title, kind]) => h("th", { class: kind, scope: "col" }, title));
  const body = rows.map((row, index) => {
    const cells = columns.map(([, kind, cell]) => h("td", { class: kind }, cell(row)));
    return h("tr", propsOf(row, index), cells);
  });
  const parts = [h("thead", {}, h("tr", {}, titles)), h("tbody", {}, body)];
  return h("div", { class: "scroll" }, h("table", { class: "rows" }, parts));
}

/**
 * @param {Props} props
 * @param {Child} title
 * @param {Child} aside Goes at the right of the title.
 * @param {Child[]} body
 */
export function panel(props, title, aside, ...body) {
  const header = h("header", {}, h("h2", {}, title), h("div", { class: "aside" }, aside));
  return h("section", { ...props, class: `panel ${props.class ?? ""}` }, header, body);
}

/**
 * @param {Child} title
 * @param {Child[]} rest
 */
export const heading = (title, ...rest) => h("div", { class: "heading" }, h("h1", {}, title), rest);

/** @param {[name: string, value: Child][]} entries */
export function facts(entries) {
  const pairs = entries.map(([name, value]) =>
    h("div", { key: name }, h("dt", {}, name), h("dd", {}, value)),
  );
  return h("dl", { class: "facts" }, pairs);
}

/**
 * Says why there is nothing to see, and what would change that.
 * @param {string} title
 * @param {Child} advice
 * @param {string} [command]
 */
export function empty(title, advice, command) {
  const example = command ? h("pre", {}, command) : null;
  return h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, advice), example);
}

/** @param {string} id */
export const queryLink = (id) =>
  h("a", { class: "mono", href: `#/queries/${encodeURIComponent(id)}` }, id);

/** The server's own text, with each query's id in it as a link. @param {string} text */
export const withQueryLinks = (text) =>
  text.split(/\b(q\d+_[0-9a-f]+)\b/).map((part, i) => (i % 2 ? queryLink(part) : part));

/** @param {string} message */
export const failure = (message) => h("pre", { class: "failure" }, message);
