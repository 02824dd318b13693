// The panel about the selected stage: its totals, charts, operators and tasks.

/** @import {Fragment, Operator, Query, StageStats, TaskStats} from "./api.js" */
/** @import {Child} from "./dom.js" */
/** @import {Unit} from "./heat.js" */
/** @import {Column} from "./widgets.js" */
import { isLive } from "./api.js";
import { fillChart, timeShares } from "./charts.js";
import { h } from "./dom.js";
import { bytes, count, distribution, duration, exact, percent, plural, ratio } from "./format.js";
import { isBottleneck, routing, stateOf, workedMs } from "./fragments.js";
import { heatMap } from "./heat.js";
import { badge, choice, facts, gauge, panel, table, tag } from "./widgets.js";

/** @typedef {{operator: Operator, depth: number}} Line */

/** Under task retry a stage may have thousands of tasks; the rest are one click away. */
const FIRST_TASKS = 12;

/**
 * @param {Operator} operator
 * @returns {Line[]}
 */
function lines(operator, depth = 0) {
  return [{ operator, depth }, ...operator.children.flatMap((child) => lines(child, depth + 1))];
}

/** @param {Line} line */
function operatorCell({ operator: { name, detail, stats }, depth }) {
  const spilled = stats?.spilled_bytes
    ? tag(`spilled ${bytes(stats.spilled_bytes)}`, "warning")
    : null;
  const notes = stats?.notes?.filter((note) => !spilled || !note.includes("spilled"));
  return h(
    "div",
    { class: "operator", "data-nested": depth > 0, "--depth": depth },
    h("strong", {}, name),
    " ",
    spilled && [spilled, " "],
    h("span", { class: "mono muted" }, detail),
    notes?.map((note) => h("div", { class: "note" }, note)),
  );
}

/** @param {Query} query @param {Fragment} fragment */
function operatorTable({ verdict }, { id, plan }) {
  const all = lines(plan);
  const findings = verdict?.findings.filter(({ fragment }) => fragment === id) ?? [];
  /** @param {Line} line */
  function estimate(line) {
    const text = count(line.operator.estimated_rows);
    const far = findings.find((it) => it.kind === "estimate" && all[it.operator ?? -1] === line);
    return far ? h("span", { class: "tag warning", title: far.text }, text) : text;
  }
  /** @type {Column<Line>[]} */
  const columns = [
    ["Operator", "wide", operatorCell],
    ["Rows", "number", ({ operator: { stats } }) => stats && exact(stats.rows)],
    ["Estimate", "number muted", estimate],
    ["CPU", "number", ({ operator: { stats } }) => stats && duration(stats.cpu_ms)],
  ];
  return table(columns, all, (_, place) => ({ key: place, "data-operator": place }));
}

/** @param {Query} query @param {TaskStats[]} tasks */
function taskTable(query, tasks) {
  /** @type {Column<TaskStats>[]} */
  const columns = [
    ["Task", "", (task) => task.task],
    ["Node", "", (task) => task.node],
    ["Work", "number", (task) => duration(workedMs(task))],
    ["Rows in", "number", (task) => count(task.input_rows)],
    ["Rows out", "number", (task) => count(task.output_rows)],
  ];
  if (tasks.some((task) => task.spilled_bytes > 0)) {
    columns.push(["Spilled", "number", (task) => bytes(task.spilled_bytes)]);
  } else {
    columns.push(["Network", "number", (task) => bytes(task.network_bytes)]);
  }
  if (isLive(query)) {
    columns.push(["Buffer", "number", (it) => gauge(`Buffer of task ${it.task}`, it.buffer_fill)]);
  } else {
    columns.push(["Memory", "number", (task) => bytes(task.peak_memory_bytes)]);
  }
  return table(columns, tasks, (task) => ({ key: task.task }));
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
      ["In memory", bytes(stats.output_bytes)],
      ["Network", bytes(stats.network_bytes)],
      ["Buffer limit", bytes(stats.buffer_limit_bytes)],
      ["Peak memory", bytes(stats.peak_memory_bytes)],
      ["Spilled", bytes(stats.spilled_bytes)],
    ]),
    part("time", "Time", `${duration(stats.wall_ms)} per task`, timeShares(stats)),
    part("fill", "Buffer fill", spread, fillChart(stats, elapsedMs)),
  ];
}

/** @param {() => void} redraw */
export function stagePanel(redraw) {
  /** What the heat map counts. @type {Unit} */
  let unit = "rows";
  let showsAllTasks = false;

  /** @param {Fragment} fragment @param {TaskStats[]} tasks */
  function outputPart(fragment, tasks) {
    const { serves, output_layout, output_keys } = fragment;
    const units = choice(["rows", "bytes"], unit, (chosen) => {
      unit = chosen;
      redraw();
    });
    const output = h(
      "p",
      { class: "output" },
      "Sends ",
      serves ? "its rows" : h("span", { class: "mono" }, output_layout.join(", ") || "no columns"),
      " as ",
      h("span", { class: "mono" }, distribution(routing(fragment), output_keys)),
    );
    const title = serves
      ? `The exchange's ${plural(serves.partitions, "partition")}`
      : "Producer by consumer";
    return part("matrix", title, units, [
      heatMap(tasks, unit, serves ? "partition" : "consumer"),
      output,
    ]);
  }

  /** @param {Query} query @param {TaskStats[]} tasks */
  function tasksPart(query, tasks) {
    if (tasks.length <= FIRST_TASKS) return part("tasks", "Tasks", null, taskTable(query, tasks));
    const byWork = tasks.toSorted((a, b) => workedMs(b) - workedMs(a));
    const shown = showsAllTasks ? byWork : byWork.slice(0, FIRST_TASKS);
    const onclick = () => {
      showsAllTasks = !showsAllTasks;
      redraw();
    };
    const label = showsAllTasks ? "Show fewer" : `Show all ${plural(tasks.length, "task")}`;
    const more = h("button", { class: "more", onclick }, label);
    return part("tasks", "Tasks", "Most work first", [taskTable(query, shown), more]);
  }

  /** @param {Query} query @param {Fragment} fragment */
  function view(query, fragment) {
    const { id, type, drivers, serves, stats } = fragment;
    const title = [
      h("span", {}, `Fragment ${id}`),
      // What matters of the fragment that fills an exchange is how it divides the rows.
      tag(serves ? distribution(serves.distribution, fragment.output_keys) : type),
      badge(stateOf(query, fragment)),
      isBottleneck(query, fragment) && tag("bottleneck", "warning"),
    ];
    const tasks = stats?.task_stats ?? [];
    const output = tasks.length > 0 && outputPart(fragment, tasks);
    const parts = [
      serves && output,
      stats && overview(stats, query.elapsed_ms),
      !serves && output,
      part("operators", "Operators", !stats && "Not started", operatorTable(query, fragment)),
      tasks.length > 0 && tasksPart(query, tasks),
    ];
    const width = `${plural(fragment.tasks, "task")} × ${plural(drivers, "driver")}`;
    return panel({ key: id, class: "detail" }, title, width, h("div", { class: "parts" }, parts));
  }

  return view;
}
