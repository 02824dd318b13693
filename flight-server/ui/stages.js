// The panel that shows all of a query's stages, as a graph or as a list.

/** @import {Fragment, Query} from "./api.js" */
/** @import {Column} from "./widgets.js" */
import { isLive } from "./api.js";
import { h } from "./dom.js";
import { fit } from "./fitting.js";
import { bytes, count, duration, ratio } from "./format.js";
import { isBottleneck, longestWorkMs, routing, stateOf, summary } from "./fragments.js";
import { stageTree } from "./tree.js";
import { MARGIN, viewport } from "./viewport.js";
import { badge, choice, gauge, panel, reveal, table, tag } from "./widgets.js";

/** Sizes in pixels, which query.css has too. In a narrower window the panels are stacked. */
const NARROWEST_SIDE_BY_SIDE = 1001;
const SHARE_BESIDE = 0.6;
/** The panel's header and footer, and the gaps above and below it. */
const AROUND_THE_GRAPH = 104;
const LOWEST_GRAPH = 400;

const LEGEND = [
  ["busy", "Working"],
  ["starved", "Waiting for input"],
  ["backpressured", "Waiting for room in its output buffer"],
  ["finished", "Has produced all its rows"],
];

/**
 * @param {(id: number) => void} select
 * @param {() => void} redraw
 */
export function stagesPanel(select, redraw) {
  const frame = viewport(redraw);
  /** @type {"Graph" | "List"} */
  let form = "Graph";
  /** @type {"Plan order" | "Most work"} */
  let order = "Plan order";
  /** @type {{key: string, isMeasured: boolean, fitted: ReturnType<typeof fit>} | null} */
  let latest = null;

  /**
   * Fits the plan to the rest of the first screen. It is not fitted again as the verdict above it
   * grows and shrinks, because the cards would jump.
   * @param {Query} query
   */
  function fitted(query) {
    const page = /** @type {HTMLElement} */ (document.getElementById("page"));
    const above = page.querySelector(".summary");
    const shape = query.fragments.map(({ sources }) => sources);
    const key = JSON.stringify([shape, isLive(query), innerWidth, innerHeight]);
    if (latest?.key === key && latest.isMeasured) return latest.fitted;
    // What is above can be measured only once it has been drawn, so this is done twice.
    const isMeasured = latest?.key === key;
    if (!isMeasured) queueMicrotask(redraw);
    const top = above ? above.getBoundingClientRect().bottom + scrollY : 0;
    const isStacked = innerWidth < NARROWEST_SIDE_BY_SIDE;
    const free = innerHeight - (isStacked ? 0 : top) - AROUND_THE_GRAPH;
    const height = Math.max(LOWEST_GRAPH, free) - 2 * MARGIN;
    const pageWidth = page.clientWidth - 2 * parseFloat(getComputedStyle(page).paddingLeft);
    /** @param {number} share */
    const room = (share) => ({ width: Math.floor(pageWidth * share) - 2 * MARGIN - 4, height });
    const beside = room(isStacked ? 1 : SHARE_BESIDE);
    latest = { key, isMeasured, fitted: fit(query.fragments, beside, room(1)) };
    return latest.fitted;
  }

  /** @param {Query} query @param {Fragment} selected */
  function list(query, selected) {
    const mostMs = Math.max(...query.fragments.map(longestWorkMs));
    /** @param {Fragment} fragment */
    const work = (fragment) => {
      const ms = longestWorkMs(fragment);
      return gauge("Work", ratio(ms, mostMs), { text: duration(ms), warns: false });
    };
    /** @param {Fragment} fragment */
    const does = (fragment) => [
      summary(fragment),
      isBottleneck(query, fragment) && [" ", tag("bottleneck", "warning")],
    ];
    /** @param {Fragment} fragment */
    const name = ({ id }) =>
      h("button", { class: "link", "aria-pressed": String(id === selected.id) }, `Fragment ${id}`);
    const consumers = new Map(
      query.fragments.flatMap(({ id, sources }) => sources.map((source) => [source, id])),
    );
    /** @param {Fragment} fragment */
    const output = (fragment) => {
      const consumer = fragment.serves ? undefined : consumers.get(fragment.id);
      return [routing(fragment), consumer !== undefined && ` to ${consumer}`];
    };
    /** @type {Column<Fragment>[]} */
    const columns = [
      ["Stage", "", name],
      ["Does", "wide wraps", does],
      ["State", "", (fragment) => badge(stateOf(query, fragment))],
      ["Output", "routing", output],
      ["Rows", "number", ({ stats }) => stats && count(stats.output_rows)],
      ["Network", "number", ({ stats }) => stats && bytes(stats.network_bytes)],
      ["Work", "number", (fragment) => fragment.stats && work(fragment)],
    ];
    const byWork = () => query.fragments.toSorted((a, b) => longestWorkMs(b) - longestWorkMs(a));
    const fragments = order === "Most work" ? byWork() : query.fragments;
    return table(columns, fragments, ({ id }) => ({
      key: id,
      "data-selected": id === selected.id,
      onclick: () => select(id),
    }));
  }

  /** @param {Query} query @param {Fragment} selected */
  function view(query, selected) {
    const { drawing, isWide } = fitted(query);
    const forms = choice(["Graph", "List"], form, (chosen) => {
      form = chosen;
      redraw();
    });
    const title = ["Stages", h("span", { class: "tally" }, query.fragments.length)];
    const toTimeline = h(
      "button",
      { class: "link", onclick: () => reveal(".timeline") },
      "Timeline ↓",
    );
    if (form === "List") {
      const orders = choice(["Plan order", "Most work"], order, (chosen) => {
        order = chosen;
        redraw();
      });
      const hint = h("span", {}, "Work is the time on a core of the stage's slowest task.");
      const body = [list(query, selected), h("div", { class: "hint" }, hint, toTimeline)];
      return {
        isWide: false,
        panel: panel({ key: "all", class: "graph" }, title, [orders, forms], body),
      };
    }
    const graph = frame.view(drawing, stageTree(query, drawing, selected.id, select));
    const states = LEGEND.map(([state = "", title]) => h("span", { title }, badge(state)));
    const legend = isLive(query) && h("div", { class: "legend" }, states);
    const hint = h(
      "span",
      {},
      "Rows flow upward. Edges show network bytes, and gauges output buffers.",
    );
    // The selected stage's panel is out of sight below a wide graph.
    const toDetail = h(
      "button",
      { class: "link clip", onclick: () => reveal(".detail") },
      `Fragment ${selected.id}: ${summary(selected, 60)} ↓`,
    );
    const body = [graph, h("div", { class: "hint" }, hint, isWide && toDetail, toTimeline)];
    const aside = [legend, frame.controls(), forms];
    return { isWide, panel: panel({ key: "all", class: "graph" }, title, aside, body) };
  }

  return view;
}
