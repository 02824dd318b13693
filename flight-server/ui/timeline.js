// The timeline of a query's tasks: a lane for each node, and in it a bar for each attempt at a task.
// Tasks that were lost, ran again or straggled have colours of their own, and are listed below it.

/** @import {Query, Span, TaskStats} from "./api.js" */
import { h } from "./dom.js";
import { byName, duration, exact, plural, ratio, sentence } from "./format.js";
import { panel, tag } from "./widgets.js";

/**
 * @typedef {"lost" | "retry" | "straggler" | "stopped" | "running" | "finished"} Kind
 * @typedef {{span: Span, lengthMs: number, kind: Kind, typicalMs?: number}} Bar
 */

/** A straggler takes this many times as long as its stage's other tasks, and this share of the whole. */
const STRAGGLER_FACTOR = 2;
const STRAGGLER_SHARE = 0.2;
const SHORTEST_STRAGGLER_MS = 200;
/** Heights in pixels. The rows of a lane get thinner as more tasks run at once. */
const TALLEST_ROW = 20;
const THINNEST_ROW = 2;
const LANE_HEIGHT = 120;
const THINNEST_LABELLED_ROW = 15;
/** A bar that was lost or ran again is drawn at least this wide, so nothing else may begin there. */
const LEAST_NOTABLE_SHARE = 0.015;
const MOST_LISTED_STRAGGLERS = 5;
const TICKS = [0, 0.25, 0.5, 0.75, 1];

/** @type {[Kind, string][]} */
const LEGEND = [
  ["running", "running"],
  ["finished", "finished"],
  ["stopped", "stopped"],
  ["straggler", "straggler"],
  ["lost", "lost"],
  ["retry", "ran again"],
];

/**
 * @template Item, Key
 * @param {Item[]} items
 * @param {(item: Item) => Key} keyOf
 */
function grouped(items, keyOf) {
  /** @type {Map<Key, Item[]>} */
  const groups = new Map();
  for (const item of items) {
    const group = groups.get(keyOf(item));
    if (group) group.push(item);
    else groups.set(keyOf(item), [item]);
  }
  return groups;
}

/**
 * How long a task of a stage takes: the median. One that was cut short says nothing of that, and
 * neither does one that had no rows, unless only one had any.
 * @param {Bar[]} bars Of that stage.
 * @param {TaskStats[]} tasks
 */
function typicalLength(bars, tasks) {
  const fed = new Set(tasks.filter((task) => task.input_rows > 0).map(({ task }) => task));
  const lengths = bars
    .filter(({ span }) => span.state === "finished" || span.state === "running")
    .filter(({ span }) => fed.size < 2 || fed.has(span.task))
    .map(({ lengthMs }) => lengthMs)
    .sort((a, b) => a - b);
  return lengths[Math.floor((lengths.length - 1) / 2)] ?? Infinity;
}

/**
 * @param {Query} query
 * @param {number} wholeMs
 */
function barsOf({ timeline, retries, fragments, elapsed_ms }, wholeMs) {
  const retried = new Set(retries.map(({ fragment, task }) => `${fragment} ${task}`));
  /** @param {Span} span @returns {Kind} */
  function kindOf({ fragment, task, attempt, state }) {
    if (state === "lost") return state;
    if (attempt > 1) return "retry";
    // It had ended, but its output was lost before it counted.
    return state === "finished" && retried.has(`${fragment} ${task}`) ? "lost" : state;
  }
  /** @type {Bar[]} */
  const bars = timeline.map((span) => {
    const lengthMs = Math.max(0, (span.end_ms ?? elapsed_ms) - span.start_ms);
    return { span, lengthMs, kind: kindOf(span) };
  });
  const shortestMs = Math.max(SHORTEST_STRAGGLER_MS, STRAGGLER_SHARE * wholeMs);
  for (const [id, own] of grouped(bars, ({ span }) => span.fragment)) {
    const typicalMs = typicalLength(own, fragments[id]?.stats?.task_stats ?? []);
    const limitMs = Math.max(shortestMs, STRAGGLER_FACTOR * typicalMs);
    for (const bar of own.filter((bar) => !isRetryOrLoss(bar) && bar.lengthMs >= limitMs)) {
      bar.kind = "straggler";
      bar.typicalMs = typicalMs;
    }
  }
  return bars;
}

/** @param {Bar} bar */
const isRetryOrLoss = ({ kind }) => kind === "lost" || kind === "retry";

/**
 * Gives each bar the first row that is free when it starts.
 * @param {Bar[]} bars
 * @param {number} wholeMs
 */
function stack(bars, wholeMs) {
  /** @type {number[]} */
  const freeFromMs = [];
  const inOrder = bars.toSorted((a, b) => a.span.start_ms - b.span.start_ms);
  const stacked = inOrder.map((bar) => {
    const free = freeFromMs.findIndex((ms) => ms <= bar.span.start_ms);
    const row = free < 0 ? freeFromMs.length : free;
    const leastMs = isRetryOrLoss(bar) ? LEAST_NOTABLE_SHARE * wholeMs : 1;
    freeFromMs[row] = bar.span.start_ms + Math.max(bar.lengthMs, leastMs);
    return { bar, row };
  });
  return { stacked, rows: freeFromMs.length };
}

/** @param {Span} span */
const nameOf = ({ task, fragment }) => `Task ${task} of fragment ${fragment}`;

/** @param {Bar} bar */
function describe({ span, lengthMs }) {
  const attempt = span.attempt > 1 ? `, attempt ${span.attempt},` : "";
  const outcome = `${span.state} after ${duration(lengthMs)}`;
  const reason = span.reason ? ` ${sentence(span.reason)}` : "";
  return `${nameOf(span)}${attempt} on ${span.node}: ${outcome}.${reason}`;
}

/**
 * The retries and the worst stragglers in words, which a keyboard can reach too.
 * @param {Query} query
 * @param {Bar[]} bars
 * @param {number} firstMs
 */
function remarks({ retries }, bars, firstMs) {
  const stragglers = bars
    .filter(({ kind }) => kind === "straggler")
    .sort((a, b) => b.lengthMs - a.lengthMs)
    .slice(0, MOST_LISTED_STRAGGLERS);
  const lines = [
    ...retries.map(({ at_ms, text }) => {
      const when = h("span", { class: "when" }, `At ${duration(Math.max(0, at_ms - firstMs))}.`);
      return h("li", {}, tag("retry", "warning"), h("span", {}, text, " ", when));
    }),
    ...stragglers.map(({ span, lengthMs, typicalMs = 0 }) => {
      const took = `${nameOf(span)} ran for ${duration(lengthMs)} on ${span.node}`;
      const text = `${took}; a typical task of that stage took ${duration(typicalMs)}.`;
      return h("li", {}, tag("straggler"), h("span", {}, text));
    }),
  ];
  return lines.length > 0 && h("ul", { class: "notes", tabindex: 0 }, lines);
}

/**
 * @param {Query} query
 * @param {number} selected The fragment whose tasks stand out.
 * @param {(id: number) => void} select
 */
export function timelinePanel(query, selected, select) {
  const { timeline, timeline_omitted: omitted } = query;
  const firstMs = timeline[0]?.start_ms ?? 0;
  if (timeline.length === 0) {
    return panel(
      { class: "timeline" },
      "Timeline",
      null,
      h("p", { class: "nothing" }, "No task has started."),
    );
  }
  const lastMs = timeline.reduce((ms, span) => Math.max(ms, span.end_ms ?? query.elapsed_ms), 0);
  const wholeMs = Math.max(1, lastMs - firstMs);
  const bars = barsOf(query, wholeMs);

  /** @param {string} node @param {Bar[]} own */
  function lane(node, own) {
    const { stacked, rows } = stack(own, wholeMs);
    const rowHeight = Math.max(THINNEST_ROW, Math.min(TALLEST_ROW, Math.floor(LANE_HEIGHT / rows)));
    const drawn = stacked.map(({ bar, row }) => {
      const { fragment, task, attempt, start_ms } = bar.span;
      const share = ratio(bar.lengthMs, wholeMs);
      const props = {
        key: `${fragment} ${task} ${attempt}`,
        class: "span",
        title: describe(bar),
        "data-kind": bar.kind,
        "data-selected": fragment === selected,
        "--start": ratio(start_ms - firstMs, wholeMs).toFixed(4),
        "--share": share.toFixed(4),
        "--row": row,
        onclick: () => select(fragment),
      };
      const label = rowHeight >= THINNEST_LABELLED_ROW && [
        h("span", { class: "long" }, `Fragment ${fragment} · task ${task}`),
        h("span", { class: "short" }, `${fragment}.${task}`),
      ];
      return h("div", props, label);
    });
    const isLost = own.some(({ span }) => span.state === "lost");
    const name = h(
      "div",
      { class: "node" },
      h("strong", {}, node),
      h("span", { "data-lost": isLost }, isLost ? "lost" : plural(own.length, "task")),
    );
    const track = { class: "spans", "--rows": rows, "--row-height": `${rowHeight}px` };
    return h("div", { key: node, class: "lane" }, name, h("div", track, drawn));
  }

  const byNode = [...grouped(bars, ({ span }) => span.node)].sort(([a], [b]) => byName(a, b));
  const ticks = TICKS.map((share) => h("span", {}, share ? duration(share * wholeMs) : "0"));
  const kinds = new Set(bars.map(({ kind }) => kind));
  const legend = LEGEND.filter(([kind]) => kinds.has(kind)).map(([kind, label]) =>
    h("span", { class: "swatch", "data-kind": kind }, label),
  );
  const hint = [
    `The first task began ${duration(firstMs)} after the statement arrived. `,
    `The tasks of fragment ${selected} have the stronger colour.`,
    omitted > 0 && ` ${exact(omitted)} later tasks are not shown.`,
  ];
  return panel(
    { class: "timeline" },
    "Timeline",
    legend,
    h(
      "div",
      { class: "lanes" },
      h("div", { class: "axis" }, ticks),
      byNode.map((it) => lane(...it)),
    ),
    remarks(query, bars, firstMs),
    h("p", { class: "hint" }, h("span", {}, hint)),
  );
}
