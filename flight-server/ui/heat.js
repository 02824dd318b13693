// The heat map of a stage's output: who sent how much to which consumer, or to which partition of a
// named exchange. The scale starts at zero, so an even exchange is one flat colour.

/** @import {TaskStats} from "./api.js" */
import { h } from "./dom.js";
import { byName, bytes, count, exact, ratio } from "./format.js";

/**
 * @typedef {"rows" | "bytes"} Unit
 * @typedef {{name: string, node: string, amounts: number[]}} Producer
 */

/** With more consumers than this, a cell is too narrow for its number. */
const MOST_LABELLED_CONSUMERS = 6;
/** With more than this, the consumers wrap like text and the producers are added up. */
const MOST_COLUMNS = 64;
/** With more tasks than this, those of a node share a row. */
const MOST_ROWS = 12;

/** @param {Producer[]} producers */
function sums(producers) {
  const length = producers.reduce((most, { amounts }) => Math.max(most, amounts.length), 0);
  return Array.from({ length }, (_, i) =>
    producers.reduce((sum, it) => sum + (it.amounts[i] ?? 0), 0),
  );
}

/** @param {number[]} amounts */
const largest = (amounts) => amounts.reduce((a, b) => Math.max(a, b), 0);

/**
 * @param {TaskStats[]} tasks
 * @param {Unit} unit
 * @returns {Producer[]}
 */
function producersOf(tasks, unit) {
  const each = tasks.map(({ task, node, rows_by_consumer, bytes_by_consumer }) => {
    const amounts = unit === "rows" ? rows_by_consumer : bytes_by_consumer;
    return { name: `Task ${task}`, node, amounts };
  });
  if (each.length <= MOST_ROWS) return each;
  return [...new Set(tasks.map(({ node }) => node))].sort(byName).map((node) => {
    const amounts = sums(each.filter((producer) => producer.node === node));
    return { name: `The tasks on ${node}`, node, amounts };
  });
}

/**
 * @param {TaskStats[]} tasks
 * @param {Unit} unit
 * @param {"consumer" | "partition"} noun
 */
export function heatMap(tasks, unit, noun) {
  const producers = producersOf(tasks, unit);
  const totals = sums(producers);
  const short = unit === "rows" ? count : bytes;
  const wraps = totals.length > MOST_COLUMNS;
  const labelled = totals.length <= MOST_LABELLED_CONSUMERS;
  const most = largest(wraps ? totals : producers.flatMap(({ amounts }) => amounts));

  /** @param {string} from @param {number} amount @param {number} index */
  const cell = (from, amount, index) => ({
    title: `${from} to ${noun} ${index}: ${exact(amount)} ${unit}`,
    "--heat": ratio(amount, most).toFixed(2),
  });

  function matrix() {
    const step = Math.ceil(totals.length / 8);
    const titles = Array.from({ length: Math.ceil(totals.length / step) }, (_, i) =>
      h("th", { scope: "col", colspan: Math.min(step, totals.length - i * step) }, i * step),
    );
    const rows = producers.map(({ name, node, amounts }) => {
      const cells = amounts.map((it, i) => h("td", cell(name, it, i), labelled && short(it)));
      return h(
        "tr",
        { key: name },
        h("th", { scope: "row", class: "clip", title: name }, node),
        cells,
      );
    });
    const head = h("tr", {}, h("th", { class: "corner" }, `to ${noun}`), titles);
    const props = { class: "heat", "data-labelled": labelled, "data-packed": totals.length > 32 };
    return h("table", props, h("thead", {}, head), h("tbody", {}, rows));
  }

  function mosaic() {
    const cells = totals.map((amount, i) => h("span", cell("All tasks", amount, i)));
    return h("div", { class: "heat mosaic", "data-fine": totals.length > 1024 }, cells);
  }

  const peak = largest(totals);
  const mean = ratio(
    totals.reduce((a, b) => a + b, 0),
    totals.length,
  );
  const fullest = `The fullest is ${noun} ${totals.indexOf(peak)}: ${short(peak)}`;
  const remark =
    totals.length > 1 && peak > 0 && `${fullest}, ${(peak / mean).toFixed(1)} × the mean.`;
  const scale = !labelled && h("div", { class: "scale" }, "0", h("span", {}), short(most));
  return [
    wraps ? mosaic() : matrix(),
    h("div", { class: "caption" }, h("span", {}, remark), scale),
  ];
}
