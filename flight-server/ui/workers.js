// The page that lists the live workers, and those that were lost or have left.

/** @import {Cluster, GoneWorker, Worker} from "./api.js" */
/** @import {Page} from "./main.js" */
/** @import {Column} from "./widgets.js" */
import { getWorkers } from "./api.js";
import { h } from "./dom.js";
import { bytes, clock, duration, exact, sentence } from "./format.js";
import { badge, empty, facts, gauge, heading, panel, table } from "./widgets.js";

/** For this long, a loss is announced at the top of the page. */
const RECENT_MS = 15 * 60_000;

/** @type {Column<Worker>[]} */
const COLUMNS = [
  ["Worker", "", (worker) => h("strong", {}, worker.name)],
  ["State", "", state],
  ["Address", "url", address],
  ["Version", "", (worker) => worker.version],
  ["Cores", "number", (worker) => worker.cores],
  ["Tasks", "number", (worker) => worker.tasks],
  ["Memory", "number", memory],
  ["Buffered", "number", (worker) => bytes(worker.buffered_bytes)],
  ["Rows scanned", "number", (worker) => exact(worker.rows_scanned)],
  ["Joined", "number", (worker) => exact(worker.rows_joined)],
  ["Aggregated", "number", (worker) => exact(worker.rows_aggregated)],
];

/** @type {Column<GoneWorker>[]} */
const GONE_COLUMNS = [
  ["Worker", "", (worker) => h("strong", {}, worker.name)],
  ["State", "", (worker) => badge(worker.state)],
  ["At", "", (worker) => clock(worker.at_ms)],
  ["Address", "url", address],
  ["Why", "wide wraps", ({ reason }) => sentence(reason ?? "it was told to stop, and left")],
];

/** @param {{url: string}} worker */
function address({ url }) {
  return h("span", { class: "mono clip", title: url }, url);
}

/** @param {Worker} worker */
function state({ state, silent_ms }) {
  const silence = silent_ms !== null && `silent for ${duration(silent_ms)}`;
  return [badge(state), silence && h("div", { class: "why" }, silence)];
}

/** @param {GoneWorker[]} gone */
function lossNotice(gone) {
  const recent = gone.filter((it) => it.state === "lost" && Date.now() - it.at_ms < RECENT_MS);
  const [latest, ...others] = recent;
  if (!latest) return null;
  const headline = h("strong", {}, `${latest.name} was lost at ${clock(latest.at_ms)}.`);
  const rest =
    others.length > 0 && ` Lost before it: ${others.map(({ name }) => name).join(", ")}.`;
  return h("p", { class: "notice", "data-state": "lost" }, headline, rest);
}

/** @param {Worker} worker */
function memory({ memory_bytes: used, memory_limit_bytes: limit }) {
  if (!limit) return bytes(used);
  return gauge("Memory", used / limit, { text: `${bytes(used)} of ${bytes(limit)}` });
}

/** @returns {Page} */
export function workersPage() {
  /** @type {Worker[]} */
  let workers = [];
  /** @type {GoneWorker[]} */
  let gone = [];

  /** @param {(worker: Worker) => number} measure */
  const total = (measure) => workers.reduce((sum, worker) => sum + measure(worker), 0);

  /** @param {Cluster} cluster */
  function view(cluster) {
    const top = [heading("Workers"), lossNotice(gone)];
    const goneList = table(GONE_COLUMNS, gone, (worker) => ({ key: worker.name }));
    const gonePanel = gone.length > 0 && panel({ class: "gone" }, "Gone", gone.length, goneList);
    if (workers.length === 0) {
      const advice = "Start one on any machine that sees the data under the same path.";
      const command = `flightx worker --join ${cluster.url}`;
      const title = gone.length > 0 ? "No workers are left" : "No workers have joined";
      return [top, gonePanel, empty(title, advice, command)];
    }
    const list = table(COLUMNS, workers, (worker) => ({ key: worker.name }));
    return [
      top,
      facts([
        ["Workers", workers.length],
        ["Cores", total((worker) => worker.cores)],
        ["Tasks", total((worker) => worker.tasks)],
        ["Buffered", bytes(total((worker) => worker.buffered_bytes))],
        ["Rows scanned", exact(total((worker) => worker.rows_scanned))],
      ]),
      h("section", { class: "panel workers" }, list),
      gonePanel,
    ];
  }

  async function load() {
    ({ workers, gone } = await getWorkers());
  }

  return { title: "Workers", tab: "Workers", load, view };
}
