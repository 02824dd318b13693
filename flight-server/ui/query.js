// The page of one query: its verdict, its SQL, the stage tree and the selected stage.

/** @import {Query} from "./api.js" */
/** @import {Layout} from "./layout.js" */
/** @import {Page} from "./main.js" */
/** @import {Unit} from "./stage.js" */
import { getQuery, isLive, killQuery } from "./api.js";
import { h } from "./dom.js";
import { bytes, clock, duration, exact, percent } from "./format.js";
import { layOut } from "./layout.js";
import { highlight } from "./sql.js";
import { stagePanel } from "./stage.js";
import { stageTree } from "./tree.js";
import { badge, empty, facts, failure, heading, panel } from "./widgets.js";

/** A tree with more rows is taller than the window, so the stage's panel follows the scrolling. */
const MOST_ROWS_IN_VIEW = 6;

const LEGEND = [
  ["busy", "Working"],
  ["starved", "Waiting for input"],
  ["backpressured", "Waiting for room in its output buffer"],
  ["finished", "Has produced all its rows"],
];

/** @param {Query} query */
function outcome({ state, error, verdict }) {
  if (error) {
    const title = state === "cancelled" ? "Cancelled" : "Error";
    return panel({ class: "error", "data-state": state }, title, null, failure(error));
  }
  if (!verdict) {
    return panel({ class: "verdict" }, "Verdict", null, h("p", { class: "muted" }, "None."));
  }
  const [headline, ...reasons] = verdict.text.split(". ");
  return panel(
    { class: "verdict", "data-bottleneck": verdict.bottleneck },
    headline,
    null,
    h("p", {}, reasons.join(". ")),
    verdict.skew.map((text) => h("p", {}, h("span", { class: "tag" }, "skew"), " ", text)),
  );
}

/** @param {Query} query */
function totals(query) {
  /** @type {[string, string][]} */
  const retried = query.attempt > 1 ? [["Attempt", exact(query.attempt)]] : [];
  return facts([
    ["Started", clock(query.started_at_ms)],
    ["Elapsed", duration(query.elapsed_ms)],
    ["Scanned", query.progress === null ? "–" : percent(query.progress)],
    ["Rows to the client", exact(query.rows)],
    ["Network", bytes(query.network_bytes)],
    ...retried,
  ]);
}

/**
 * @param {string} id
 * @param {string | null} fragmentInAddress
 * @param {() => void} redraw
 * @returns {Page}
 */
export function queryPage(id, fragmentInAddress, redraw) {
  const path = `queries/${encodeURIComponent(id)}`;
  /** @type {Query | null} */
  let query = null;
  let selected = fragmentInAddress === null ? null : Number(fragmentInAddress);
  /** @type {Unit} */
  let unit = "rows";
  /** @type {"offered" | "confirming" | "sent"} */
  let kill = "offered";
  /** @type {string | null} */
  let killError = null;

  /** @param {number} fragment */
  function select(fragment) {
    selected = fragment;
    history.replaceState(null, "", `#/${path}?fragment=${fragment}`);
    redraw();
  }

  /** @param {Unit} choice */
  function setUnit(choice) {
    unit = choice;
    redraw();
  }

  /** @param {typeof kill} step */
  async function setKill(step) {
    kill = step;
    killError = null;
    redraw();
    if (step !== "sent") return;
    try {
      await killQuery(id);
    } catch (error) {
      kill = "offered";
      killError = `The query was not killed: ${error instanceof Error ? error.message : error}`;
      redraw();
    }
  }

  function killButtons() {
    /**
     * @param {string} label
     * @param {string} kind
     * @param {typeof kill} step
     */
    const button = (label, kind, step) =>
      h("button", { class: kind, disabled: kill === "sent", onclick: () => setKill(step) }, label);
    if (kill !== "confirming") return button("Kill query", "button danger", "confirming");
    // The second half of a double click lands on the harmless one.
    return [
      button("Yes, kill it", "button danger", "sent"),
      button("Keep running", "button", "offered"),
    ];
  }

  /**
   * @param {Query} query
   * @param {Layout} layout
   */
  function stages(query, layout) {
    const root = query.fragments[0];
    if (!root) {
      return query.state === "queued"
        ? empty("Queued", "Its stages appear here when it starts.")
        : empty("No stages", "This statement has no distributed plan.");
    }
    // Chosen once: a panel that followed a changing verdict would jump while it is being read.
    selected ??= query.verdict?.fragment ?? root.id;
    const fragment = query.fragments.find(({ id }) => id === selected) ?? root;
    const tree = stageTree(query, layout, fragment.id, select);
    const legend = LEGEND.map(([state = "", title]) => h("span", { title }, badge(state)));
    return h(
      "div",
      {
        class: "stages",
        "data-tall": layout.rows > MOST_ROWS_IN_VIEW,
        "--columns": layout.columns,
      },
      panel(
        { class: "graph" },
        "Stages",
        legend,
        h("div", { class: "scroll" }, tree),
        h("p", { class: "hint" }, "Data flows upward. Each gauge is a stage's output buffer."),
      ),
      stagePanel(query, fragment, unit, setUnit),
    );
  }

  function view() {
    const title = h("span", { class: "mono" }, id);
    if (!query) {
      const advice = "The server keeps a bounded history, and forgets it when it stops. ";
      const back = h("a", { href: "#/" }, "See the queries");
      return [heading(title), empty("No such query", [advice, back])];
    }
    const json = h("a", { class: "button", href: `api/${path}` }, "JSON");
    const actions = h("div", { class: "actions" }, json, isLive(query) && killButtons());
    const layout = layOut(query.fragments);
    const sql = panel({ class: "sql" }, "SQL", null, h("pre", {}, highlight(query.sql)));
    return [
      heading(title, badge(query.state), totals(query), actions),
      killError && failure(killError),
      h("div", { class: "summary", "--columns": layout.columns }, outcome(query), sql),
      stages(query, layout),
    ];
  }

  async function load() {
    const latest = await getQuery(id);
    // An ended query stays on the screen when it drops out of the server's history.
    if (latest || (query && isLive(query))) query = latest;
  }

  return { title: id, tab: "Queries", load, view };
}
