// The panel about the selected stage: its totals, charts, operators and tasks.

/** @import {Fragment, Operator, Query, StageStats, TaskStats} from "./api.js" */
/** @import {Child} from "./dom.js" */
/** @import {Column} from "./widgets.js" */
import { fillChart, heatMap, timeShares } from "./charts.js";
import { h } from "./dom.js";
import { bytes, distribution, duration, exact, percent, plural, ratio } from "./format.js";
import { stateOf } from "./tree.js";
import { badge, facts, gauge, panel, table } from "./widgets.js";

/**
 * @typedef {"rows" | "bytes"} Unit
 * @typedef {{operator: Operator, depth: number, path: string}} Line
 */

/** @type {Column<Line>[]} */
const OPERATOR_COLUMNS = [
  ["Operator", "wide", operatorCell],
  ["Rows", "number", ({ operator: { stats } }) => stats && exact(stats.rows)],
  ["CPU", "number", ({ operator: { stats } }) => stats && duration(stats.cpu_ms)],
];

/** @type {Column<TaskStats>[]} */
const TASK_COLUMNS = [
  ["Task", "", (task) => task.task],
  ["Node", "", (task) => task.node],
  ["Rows", "number", (task) => exact(task.output_rows)],
  ["Output", "number", (task) => bytes(task.output_bytes)],
  ["Network", "number", (task) => bytes(task.network_bytes)],
  ["Buffer", "number", (task) => gauge(`Buffer of task ${task.task}`, task.buffer_fill)],
];

/**
 * @param {Operator} operator
 * @returns {Line[]}
 */
function lines(operator, depth = 0, path = "") {
  const below = operator.children.flatMap((child, i) => lines(child, depth + 1, `${path}/${i}`));
  return [{ operator, depth, path }, ...below];
}

/** @param {Line} line */
function operatorCell({ operator: { name, detail, stats }, depth }) {
  return h(
    "div",
    { class: "operator", "data-nested": depth > 0, "--depth": depth },
    h("strong", {}, name),
    " ",
    h("span", { class: "mono muted" }, detail),
    stats?.notes?.map((note) => h("div", { class: "note" }, note)),
  );
}

/**
 * @param {string} kind
 * @param {string} title
 * @param {Child} aside
 * @param {Child} body
 */
function part(kind, title, aside, body) {
  const header = h("header", {}, h("h3", {}, title), h("div", { class: "aside" }, aside));
  return h("section", { class: `part ${kind}` }, header, body);
}

/**
 * @param {StageStats} stats
 * @param {number} elapsedMs
 */
function overview(stats, elapsedMs) {
  const peak = ratio(stats.buffer_peak_bytes, stats.buffer_limit_bytes);
  const spread = [
    `median ${percent(stats.buffer_fill_median)}`,
    `p95 ${percent(stats.buffer_fill_p95)}`,
    `peak ${percent(peak)}`,
  ].join(" · ");
  return [
    facts([
      ["Rows out", exact(stats.output_rows)],
      ["Pages", exact(stats.output_pages)],
      ["Output", bytes(stats.output_bytes)],
      ["Network", bytes(stats.network_bytes)],
      ["Buffer limit", bytes(stats.buffer_limit_bytes)],
      ["Peak memory", bytes(stats.peak_memory_bytes)],
    ]),
    part("time", "Time", `${duration(stats.wall_ms)} per task`, timeShares(stats)),
    part("fill", "Buffer fill", spread, fillChart(stats, elapsedMs)),
  ];
}

/**
 * @param {Query} query
 * @param {Fragment} fragment
 * @param {Unit} unit What the heat map counts.
 * @param {(unit: Unit) => void} setUnit
 */
export function stagePanel(query, fragment, unit, setUnit) {
  const { id, type, tasks, drivers, stats } = fragment;
  const title = [
    h("span", {}, `Fragment ${id}`),
    h("span", { class: "tag" }, type),
    badge(stateOf(query, fragment)),
  ];
  const units = /** @type {Unit[]} */ (["rows", "bytes"]).map((choice) => {
    const pressed = String(choice === unit);
    return h("button", { "aria-pressed": pressed, onclick: () => setUnit(choice) }, choice);
  });
  const unitSwitch = h("div", { class: "switch" }, units);
  const output = h(
    "p",
    { class: "output" },
    "Sends ",
    h("span", { class: "mono" }, fragment.output_layout.join(", ") || "no columns"),
    " as ",
    h("span", { class: "mono" }, distribution(fragment.output_partitioning, fragment.output_keys)),
  );
  const operators = table(OPERATOR_COLUMNS, lines(fragment.plan), (line) => line.path);
  const taskStats = stats?.task_stats ?? [];
  const taskTable = table(TASK_COLUMNS, taskStats, (task) => task.task);
  const parts = [
    stats && overview(stats, query.elapsed_ms),
    taskStats.length > 0 &&
      part("matrix", "Producer by consumer", unitSwitch, [heatMap(taskStats, unit), output]),
    part("operators", "Operators", !stats && "Not started", operators),
    taskStats.length > 0 && part("tasks", "Tasks", null, taskTable),
  ];
  const width = `${plural(tasks, "task")} × ${plural(drivers, "driver")}`;
  return panel({ key: id, class: "detail" }, title, width, h("div", { class: "parts" }, parts));
}
