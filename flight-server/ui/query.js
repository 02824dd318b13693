// The page of one query: its verdict, its SQL, its stages, the selected stage and the timeline.

/** @import {Query} from "./api.js" */
/** @import {Child} from "./dom.js" */
/** @import {Page} from "./main.js" */
import { getQuery, isLive, killQuery } from "./api.js";
import { h } from "./dom.js";
import { bytes, clock, duration, exact, percent } from "./format.js";
import { highlight } from "./sql.js";
import { stagePanel } from "./stage.js";
import { stagesPanel } from "./stages.js";
import { timelinePanel } from "./timeline.js";
import { outcomePanels } from "./verdict.js";
import { panToSelected } from "./viewport.js";
import { badge, empty, facts, failure, heading, panel, reveal } from "./widgets.js";

/** A statement with more lines or letters than these may not fit its panel. */
const FEW_LINES = 2;
const FEW_CHARS = 100;

/** @param {Query} query */
function totals(query) {
  const { exchange, attempt, task_retries } = query;
  /** @type {[string, Child][]} */
  const entries = [
    ["Started", clock(query.started_at_ms)],
    ["Elapsed", duration(query.elapsed_ms)],
    ["Scanned", query.progress === null ? "–" : percent(query.progress)],
    [exchange === null ? "Rows to the client" : "Rows to the exchange", exact(query.rows)],
    ["Network", bytes(query.network_bytes)],
  ];
  if (exchange !== null) {
    const href = `#/exchanges/${encodeURIComponent(exchange)}`;
    entries.push(["Exchange", h("a", { class: "clip", href, title: exchange }, exchange)]);
  }
  if (attempt > 1) entries.push(["Attempt", exact(attempt)]);
  if (task_retries > 0) entries.push(["Task retries", exact(task_retries)]);
  return facts(entries);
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
  let showsAllSql = false;
  /** @type {"offered" | "confirming" | "sent"} */
  let kill = "offered";
  /** @type {string | null} */
  let killError = null;
  const outcome = outcomePanels(showStage, redraw);
  const allStages = stagesPanel(select, redraw);
  const oneStage = stagePanel(redraw);

  /** @param {number} fragment */
  function select(fragment) {
    selected = fragment;
    history.replaceState(null, "", `#/${path}?fragment=${fragment}`);
    redraw();
    panToSelected();
  }

  /** @param {number} fragment @param {string} [part] */
  function showStage(fragment, part = "") {
    select(fragment);
    reveal(`.detail ${part}`);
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

  /** @param {Query} query */
  function sqlPanel({ sql }) {
    const onclick = () => {
      showsAllSql = !showsAllSql;
      redraw();
    };
    const isLong = sql.length > FEW_CHARS || sql.split("\n").length > FEW_LINES;
    const toggle = h("button", { class: "link", onclick }, showsAllSql ? "Collapse" : "Expand");
    const text = h("pre", { tabindex: 0 }, highlight(sql));
    return panel({ class: "sql", "data-expanded": showsAllSql }, "SQL", isLong && toggle, text);
  }

  /** @param {Query} query */
  function stages(query) {
    const root = query.fragments[0];
    if (!root) {
      return query.state === "queued"
        ? empty("Queued", "Its stages appear here when it starts.")
        : empty("No stages", "This statement has no distributed plan.");
    }
    // Chosen once: a panel that followed a changing verdict would jump while it is being read.
    selected ??= query.fragments.find((it) => it.serves)?.id ?? query.verdict?.fragment ?? root.id;
    const fragment = query.fragments[selected] ?? root;
    const { panel, isWide } = allStages(query, fragment);
    return h(
      "div",
      { class: "stages", "data-wide": isWide },
      panel,
      oneStage(query, fragment),
      timelinePanel(query, fragment.id, select),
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
    return [
      heading(title, badge(query.state), totals(query), actions),
      killError && failure(killError),
      h(
        "div",
        { class: "summary" },
        h("div", { class: "outcome" }, outcome(query)),
        sqlPanel(query),
      ),
      stages(query),
    ];
  }

  async function load() {
    const latest = await getQuery(id);
    // An ended query stays on the screen when it drops out of the server's history.
    if (latest || (query && isLive(query))) query = latest;
  }

  return { title: id, tab: "Queries", load, view };
}
