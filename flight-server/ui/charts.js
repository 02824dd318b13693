// The three pictures of one stage: where its time went, how full its buffer was, and which task
// sent how much to which consumer.

/** @import {StageStats, TaskStats} from "./api.js" */
import { h } from "./dom.js";
import { bytes, count, duration, exact, percent, ratio } from "./format.js";

/** With more consumers than this, a cell is too narrow for its number. */
const MOST_LABELLED_CONSUMERS = 6;
/** Of a stage's wall time. */
const NOTABLE_SHARE = 0.1;

/** @param {StageStats} stats */
export function timeShares(stats) {
  const queued = stats.waiting_for_core_ms;
  const crowded = `Busy, ${percent(ratio(queued, stats.busy_ms))} of it waiting for a core`;
  /** @type {[state: string, label: string, ms: number][]} */
  const parts = [
    ["busy", queued >= NOTABLE_SHARE * stats.wall_ms ? crowded : "Busy", stats.busy_ms],
    ["starved", "Blocked on input", stats.blocked_on_input_ms],
    ["backpressured", "Blocked on output", stats.blocked_on_output_ms],
  ];
  const bars = parts.map(([state, , ms]) =>
    h("span", { "data-state": state, "--share": ratio(ms, stats.wall_ms) }),
  );
  const lines = parts.map(([state, label, ms]) =>
    h(
      "li",
      { "data-state": state },
      h("span", {}, label),
      h("span", { class: "muted" }, duration(ms)),
      h("strong", {}, percent(ratio(ms, stats.wall_ms))),
    ),
  );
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

/**
 * A row for each producer task and a column for each consumer. The scale starts at zero, so an
 * even exchange is one flat colour and a skewed one has a dark column.
 * @param {TaskStats[]} tasks
 * @param {"rows" | "bytes"} unit
 */
export function heatMap(tasks, unit) {
  /** @param {TaskStats} task */
  const sent = (task) => (unit === "rows" ? task.rows_by_consumer : task.bytes_by_consumer);
  const most = tasks.flatMap(sent).reduce((a, b) => Math.max(a, b), 0);
  const consumers = Math.max(0, ...tasks.map((task) => sent(task).length));
  const labelled = consumers <= MOST_LABELLED_CONSUMERS;
  const step = Math.ceil(consumers / 8);
  const short = unit === "rows" ? count : bytes;

  const titles = Array.from({ length: Math.ceil(consumers / step) }, (_, i) =>
    h("th", { scope: "col", colspan: Math.min(step, consumers - i * step) }, i * step),
  );
  const rows = tasks.map((task) => {
    const cells = sent(task).map((amount, consumer) => {
      const title = `Task ${task.task} to consumer ${consumer}: ${exact(amount)} ${unit}`;
      return h(
        "td",
        { title, "--heat": ratio(amount, most).toFixed(2) },
        labelled && short(amount),
      );
    });
    const name = h("th", { scope: "row", class: "clip", title: `Task ${task.task}` }, task.node);
    return h("tr", { key: task.task }, name, cells);
  });
  const head = h("tr", {}, h("th", { class: "corner" }, "to consumer"), titles);
  const props = { class: "heat", "data-labelled": labelled, "data-packed": consumers > 32 };
  return [
    h("table", props, h("thead", {}, head), h("tbody", {}, rows)),
    !labelled && h("div", { class: "scale" }, "0", h("span", {}), short(most)),
  ];
}
