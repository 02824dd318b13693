// Two pictures of one stage: where its time went, and how full its buffer was.

/** @import {StageStats} from "./api.js" */
/** @import {Props} from "./dom.js" */
import { h } from "./dom.js";
import { duration, percent, ratio } from "./format.js";

/** Of a stage's wall time. */
const NOTABLE_SHARE = 0.02;

/** @param {StageStats} stats */
export function timeShares(stats) {
  /** @type {[state: string, label: string, ms: number][]} */
  const parts = [
    ["busy", "Busy", stats.busy_ms],
    ["starved", "Blocked on input", stats.blocked_on_input_ms],
    ["backpressured", "Blocked on output", stats.blocked_on_output_ms],
  ];
  /** Each is within the part of the same state. @type {typeof parts} */
  const waits = [
    ["busy", "waiting for a core", stats.waiting_for_core_ms],
    ["starved", "waiting for storage", stats.waiting_for_storage_ms],
    ["starved", "waiting for runtime filters", stats.waiting_for_filters_ms],
  ];
  const notable = waits.filter(([, , ms]) => ms > NOTABLE_SHARE * stats.wall_ms);
  /** @param {Props} props @param {string} label @param {number} ms */
  const line = (props, label, ms) =>
    h(
      "li",
      props,
      h("span", {}, label),
      h("span", { class: "muted" }, duration(ms)),
      h("strong", {}, percent(ratio(ms, stats.wall_ms))),
    );
  const bars = parts.map(([state, , ms]) =>
    h("span", { "data-state": state, "--share": ratio(ms, stats.wall_ms) }),
  );
  const lines = parts.map(([state, label, ms]) => [
    line({ "data-state": state }, label, ms),
    notable.filter(([of]) => of === state).map(([, ...wait]) => line({ class: "within" }, ...wait)),
  ]);
  return [h("div", { class: "shares" }, bars), h("ul", { class: "key" }, lines)];
}

/**
 * Every stage is drawn over the whole query's time, so that two stages can be compared.
 * @param {StageStats} stats
 * @param {number} elapsedMs
 */
export function fillChart({ fill_history: history }, elapsedMs) {
  const [first, last] = [history[0], history.at(-1)];
  if (!first || !last) return h("p", { class: "muted" }, "No sample has been taken.");
  const spanMs = Math.max(1, elapsedMs, last[0]);
  /** @param {number} ms */
  const x = (ms) => ((ms / spanMs) * 100).toFixed(2);
  const points = history.map(
    ([ms, fill]) => `${x(ms)} ${(100 - Math.min(1, fill) * 100).toFixed(1)}`,
  );
  const line = `M${points.join("L")}h0`;
  const canvas = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" };
  /** @param {string[]} labels */
  const ticks = (...labels) => labels.map((label) => h("span", {}, label));
  return h(
    "div",
    { class: "chart" },
    h("div", { class: "y" }, ticks("100%", "50%", "0")),
    h(
      "svg",
      { ...canvas, "aria-label": "Buffer fill over time" },
      h("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
      h("path", { class: "area", d: `${line}V100H${x(first[0])}Z` }),
      h("path", { class: "line", d: line }),
    ),
    h("div", { class: "x" }, ticks("0", duration(spanMs / 2), duration(spanMs))),
  );
}
