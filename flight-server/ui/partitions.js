// The partitions of one named exchange: which of them need attention, where they live, and a table.

/** @import {Exchange, Partition} from "./api.js" */
/** @import {Column} from "./widgets.js" */
import { h } from "./dom.js";
import { byName, bytes, duration, exact, plural, ratio } from "./format.js";
import { badge, gauge, table } from "./widgets.js";

/** @param {Partition} partition */
const unread = ({ rows_in, rows_out }) => Math.max(0, rows_in - rows_out);

/** @param {Exchange} exchange @param {Partition} partition */
const ticket = ({ name }, { partition }) => `${name}/${partition}`;

/** Those that need attention, worst first. @param {Exchange} exchange */
const troubled = ({ attention, partitions }) =>
  attention.flatMap((number) => partitions[number] ?? []);

/** What is wrong with a partition that needs attention. @param {Partition} partition */
function trouble({ error, readers, reader, idle_ms }) {
  if (error) return error;
  if (readers > 0) return `its reader has taken nothing for ${duration(idle_ms)}`;
  return reader ? "its reader has left" : "no reader has come";
}

/** Says how many partitions are in trouble, and names the worst. @param {Exchange} exchange */
export function attentionNotices(exchange) {
  const all = troubled(exchange);
  const failed = all.filter(({ state }) => state === "failed");
  const stalled = all.filter(({ state }) => state !== "failed");
  /**
   * @param {Partition[]} some
   * @param {string} state Whose colour it has.
   * @param {string} predicate
   */
  function notice(some, state, predicate) {
    const [worst] = some;
    if (!worst) return null;
    const headline = `${exact(some.length)} of ${plural(exchange.partitions.length, "partition")}`;
    const where = `${ticket(exchange, worst)} on ${worst.node}`;
    const behind = worst.error ? "" : ` has ${plural(unread(worst), "unread row")}`;
    const reader = worst.reader ? ` (${worst.reader})` : "";
    // The error of the whole exchange is shown once, below.
    const isOwn = !worst.error || worst.error !== exchange.error;
    return h(
      "p",
      { class: "notice", "data-state": state },
      h("strong", {}, `${headline} ${predicate}.`),
      isOwn && ` ${where}${behind}: ${trouble(worst)}${reader}.`,
    );
  }
  return [
    notice(failed, "failed", "failed"),
    notice(stalled, "backpressured", `${stalled.length > 1 ? "are" : "is"} not being read`),
  ];
}

/** How many partitions are in each state, and on each node. @param {Exchange} exchange */
export function census({ states, partitions }) {
  const byState = Object.entries(states).map(([state, number]) =>
    h("span", { key: state }, badge(state), " ", exact(number)),
  );
  const nodes = [...new Set(partitions.map(({ node }) => node))].sort(byName);
  const homes = nodes.map((node) => {
    const own = partitions.filter((partition) => partition.node === node);
    return h("span", { key: node }, h("strong", {}, node), ` has ${exact(own.length)}`);
  });
  return [h("div", { class: "states" }, byState), h("div", { class: "homes" }, homes)];
}

/**
 * Those that need attention come first. A number finds that partition, and any other text those
 * with it in their ticket, state, node or reader.
 * @param {Exchange} exchange
 * @param {string} wanted In lower case.
 */
export function inOrder(exchange, wanted) {
  const all = [...new Set([...troubled(exchange), ...exchange.partitions])];
  if (/^\d+$/.test(wanted)) return all.filter(({ partition }) => partition === Number(wanted));
  return all.filter((it) =>
    [ticket(exchange, it), it.state, it.node, it.reader].join(" ").toLowerCase().includes(wanted),
  );
}

/** @param {Exchange} exchange @param {Partition[]} partitions */
export function partitionTable(exchange, partitions) {
  const attention = new Set(exchange.attention);
  /** @param {Partition} row */
  function state(row) {
    const why = attention.has(row.partition) && trouble(row);
    const reason = why && h("span", { class: row.error ? "reason" : "why", title: why }, why);
    return h("div", { class: "explained" }, badge(row.state), reason);
  }
  /** @param {Partition} row */
  const read = (row) => gauge("Rows read", ratio(row.rows_out, row.rows_in), { warns: false });
  /** @param {Partition} row */
  const name = (row) =>
    h("span", { class: "mono clip", title: ticket(exchange, row) }, ticket(exchange, row));
  /** @type {Column<Partition>[]} */
  const columns = [
    ["Ticket", "ticket", name],
    ["State", "wide", state],
    ["Readers", "number", (row) => row.readers],
    ["Rows in", "number", (row) => exact(row.rows_in)],
    ["Rows out", "number", (row) => exact(row.rows_out)],
    ["Read so far", "number", read],
    ["Buffered", "number", (row) => bytes(row.buffered_bytes)],
    ["Spilled", "number", (row) => bytes(row.spilled_bytes)],
    ["Latest reader", "muted", (row) => row.reader ?? "–"],
    ["Node", "", (row) => row.node],
  ];
  return table(columns, partitions, ({ partition }) => ({
    key: partition,
    "data-attention": attention.has(partition),
  }));
}
