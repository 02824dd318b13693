// Draws the stage tree: a card for each fragment with its output buffer on top, and an edge up to
// its consumer that is as thick as the bytes it has carried.

/** @import {Fragment, Operator, Query} from "./api.js" */
/** @import {Layout, Place} from "./layout.js" */
import { isLive } from "./api.js";
import { h } from "./dom.js";
import { bytes, distribution, exact, percent, plural, ratio } from "./format.js";
import { badge, gauge } from "./widgets.js";

/** Heights in pixels. Widths are shares of the panel, so nothing has to be measured. */
const ROOMY = { card: 96, gap: 50 };
const DENSE = { card: 72, gap: 44 };
const CLIENT_HEIGHT = 30;
const MOST_ROOMY_FRAGMENTS = 8;
const THINNEST_EDGE = 1.5;
const THICKEST_EDGE = 14;

/** Operators that are in nearly every fragment, and so say nothing about this one. */
const PLUMBING = /^(Remote|Local|Project|Filter|CollectKeys|RuntimeFilter)/;

/**
 * A stage's state in one word. A query that was cut short leaves stages that never finished.
 * @param {Query} query
 * @param {Fragment} fragment
 */
export function stateOf(query, { stats }) {
  if (isLive(query)) return stats?.state ?? "pending";
  return query.state === "finished" ? "finished" : "stopped";
}

/**
 * @param {Operator} operator
 * @returns {string[]}
 */
function landmarks({ name, detail, children }) {
  const own = name === "TableScan" ? `Scan ${detail.split(",")[0]}` : name;
  return [...(PLUMBING.test(name) ? [] : [own]), ...children.flatMap(landmarks)];
}

/** What a fragment does, in a few words. @param {Fragment} fragment */
const summary = ({ plan }) => [...new Set(landmarks(plan))].join(" · ") || plan.name;

/**
 * @param {Query} query
 * @param {Layout} layout
 * @param {number} selected
 * @param {(id: number) => void} select
 */
export function stageTree(query, { places, rows, columns }, selected, select) {
  const dense = places.length > MOST_ROOMY_FRAGMENTS;
  const size = dense ? DENSE : ROOMY;
  /** @param {number} row */
  const top = (row) => CLIENT_HEIGHT + size.gap + row * (size.card + size.gap);
  const height = top(rows) - size.gap;
  const most = Math.max(...places.map(({ fragment }) => fragment.stats?.output_bytes ?? 0));

  /** @param {Place} place */
  function edge({ fragment, consumer, row, column }) {
    // Edges reach their consumer side by side, in the order of its sources.
    const siblings = consumer?.fragment.sources ?? [fragment.id];
    const offset = ((siblings.indexOf(fragment.id) + 0.5) / siblings.length - 0.5) * 0.5;
    const [from, to] = [column + 0.5, (consumer?.column ?? column) + 0.5 + offset];
    const [foot, head] = [top(row), top(row) - size.gap];
    const [bend, middle] = [foot - size.gap * 0.2, foot - size.gap * 0.68];
    // The square root keeps a small edge visible beside one a hundred times its size.
    const weight = Math.sqrt(ratio(fragment.stats?.output_bytes ?? 0, most));
    return h("path", {
      key: fragment.id,
      "data-edge": fragment.id,
      "data-state": stateOf(query, fragment),
      d: `M${from} ${foot}V${bend}C${from} ${middle - 6} ${to} ${middle + 6} ${to} ${head}`,
      "stroke-width": (THINNEST_EDGE + weight * (THICKEST_EDGE - THINNEST_EDGE)).toFixed(1),
    });
  }

  /** @param {Place} place */
  function nodes({ fragment, consumer, row, column }) {
    const at = { "--column": column, "--top": `${top(row)}px` };
    const { id, stats } = fragment;
    const props = {
      ...at,
      key: `stage ${id}`,
      class: "stage",
      "data-fragment": id,
      "data-state": stateOf(query, fragment),
      "aria-pressed": String(id === selected),
      title: summary(fragment),
      onclick: () => select(id),
    };
    const sink = fragment.subquery ? "Scalar subquery" : `Client · ${plural(query.rows, "row")}`;
    const label = [
      h("span", {}, fragment.output_partitioning),
      stats && h("strong", {}, bytes(stats.output_bytes)),
    ];
    return [
      !consumer && h("div", { "--column": column, key: `sink ${id}`, class: "sink" }, sink),
      h("div", { ...at, key: `flow ${id}`, class: "flow", title: flowTitle(fragment) }, label),
      h("button", props, card(query, fragment)),
    ];
  }

  const canvas = { viewBox: `0 0 ${columns} ${height}`, preserveAspectRatio: "none" };
  const props = {
    class: "tree",
    "data-dense": dense,
    "--height": `${height}px`,
    "--card-height": `${size.card}px`,
    "--sink-height": `${CLIENT_HEIGHT}px`,
  };
  const edges = h("svg", { ...canvas, "aria-hidden": "true" }, places.map(edge));
  return h("div", props, edges, places.map(nodes));
}

/** @param {Fragment} fragment */
function flowTitle({ output_partitioning, output_keys, stats }) {
  const kind = distribution(output_partitioning, output_keys);
  if (!stats) return kind;
  const moved = `${exact(stats.output_rows)} rows, ${bytes(stats.output_bytes)} in memory`;
  return `${kind}: ${moved}, ${bytes(stats.network_bytes)} on the network`;
}

/**
 * @param {Query} query
 * @param {Fragment} fragment
 */
function card(query, fragment) {
  const { id, tasks, stats } = fragment;
  const peak = stats ? ratio(stats.buffer_peak_bytes, stats.buffer_limit_bytes) : 0;
  const label = `Buffer of fragment ${id}`;
  // An ended query's buffers are all empty, so each shows how full it once was.
  const buffer = isLive(query)
    ? gauge(label, stats?.buffer_fill ?? 0)
    : gauge(label, 0, { text: `peak ${percent(Math.min(1, peak))}`, peak });
  const work = [plural(tasks, "task"), stats && plural(stats.output_rows, "row")];
  const name = h("strong", {}, h("span", { class: "noun" }, "Fragment "), id);
  return [
    h("span", { class: "buffer" }, buffer),
    h("span", { class: "title" }, name, badge(stateOf(query, fragment))),
    h("span", { class: "does clip" }, summary(fragment)),
    h("span", { class: "work clip" }, work.filter(Boolean).join(" · ")),
  ];
}
