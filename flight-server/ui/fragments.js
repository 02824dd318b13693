// What the parts of a query's page say about a fragment: its state, and what it does in a few words.

/** @import {Fragment, Operator, Query} from "./api.js" */
import { isLive } from "./api.js";

/** Operators that are in nearly every fragment, and so say nothing about this one. */
const PLUMBING = /^(Remote|Local|Project|Filter|CollectKeys|RuntimeFilter)/;

/**
 * A stage's state in one word. A query that was cut short leaves stages that never finished.
 * @param {Query} query
 * @param {Fragment} fragment
 */
export function stateOf(query, { id, tasks, stats }) {
  if (isLive(query)) return stats?.state ?? "pending";
  if (query.state === "finished") return "finished";
  const done = query.timeline.filter((span) => span.fragment === id && span.state === "finished");
  return new Set(done.map(({ task }) => task)).size === tasks ? "finished" : "stopped";
}

/**
 * @param {Operator} operator
 * @returns {string[]}
 */
function landmarks({ name, detail, children }) {
  const own = name === "TableScan" ? `Scan ${detail.split(",")[0]}` : name;
  return [...(PLUMBING.test(name) ? [] : [own]), ...children.flatMap(landmarks)];
}

/** The less a name tells one fragment from another, the higher. @param {string} name */
const dullness = (name) => (name.startsWith("Scan ") ? 0 : name.includes("Join") ? 1 : 2);

/**
 * What a fragment does. To fit `mostChars` it leaves out whole names, the dullest first.
 * @param {Fragment} fragment
 */
export function summary({ plan }, mostChars = Infinity) {
  const names = new Set(landmarks(plan));
  const text = () => [...names].join(" · ");
  const [, ...dispensable] = [...names].sort((a, b) => dullness(a) - dullness(b));
  for (const name of dispensable.reverse()) {
    if (text().length > mostChars) names.delete(name);
  }
  return text() || plan.name;
}

/** How its output is divided. For a named exchange, in the words of CREATE EXCHANGE. @param {Fragment} fragment */
export const routing = ({ serves, output_partitioning }) =>
  serves?.distribution ?? output_partitioning;

/** The time that a task ran on a core. @param {{busy_ms: number, waiting_for_core_ms: number}} times */
export const workedMs = (times) => Math.max(0, times.busy_ms - times.waiting_for_core_ms);

/** The work of the task that worked longest. @param {Fragment} fragment */
export const longestWorkMs = ({ stats }) =>
  (stats?.task_stats ?? []).reduce((most, task) => Math.max(most, workedMs(task)), 0);

/** @param {Query} query @param {Fragment} fragment */
export const isBottleneck = ({ verdict }, { id }) =>
  verdict?.bottleneck === "fragment" && verdict.fragment === id;
