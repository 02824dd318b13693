// The page that lists the named exchanges and their partitions.

/** @import {Exchange, Partition} from "./api.js" */
/** @import {Page} from "./main.js" */
/** @import {Column} from "./widgets.js" */
import { getExchanges } from "./api.js";
import { h } from "./dom.js";
import { bytes, distribution, exact, plural, ratio } from "./format.js";
import { badge, empty, failure, gauge, heading, panel, queryLink, table } from "./widgets.js";

/** An exchange may have thousands of partitions; the rest are one click away. */
const FIRST_PARTITIONS = 16;

/**
 * @param {Exchange} exchange
 * @returns {Column<Partition>[]}
 */
function columns(exchange) {
  /** @param {Partition} partition */
  const read = ({ rows_in, rows_out }) =>
    gauge("Rows read", ratio(rows_out, rows_in), { warns: false });
  return [
    ["Ticket", "", (row) => h("span", { class: "mono" }, `${exchange.name}/${row.partition}`)],
    ["State", "state", (row) => badge(row.state)],
    ["Readers", "number", (row) => row.readers],
    ["Rows in", "number", (row) => exact(row.rows_in)],
    ["Rows out", "number", (row) => exact(row.rows_out)],
    ["Read so far", "number", read],
    ["Buffered", "number", (row) => bytes(row.buffered_bytes)],
    ["Spilled", "number", (row) => bytes(row.spilled_bytes)],
    ["Node", "", (row) => row.node],
  ];
}

/**
 * @param {() => void} redraw
 * @returns {Page}
 */
export function exchangesPage(redraw) {
  /** @type {Exchange[]} */
  let exchanges = [];
  /** @type {Set<string>} */
  const expanded = new Set();

  /** @param {Exchange} exchange */
  function card(exchange) {
    const { name, partitions, buffered_bytes: used, buffer_limit_bytes: limit } = exchange;
    const title = [
      h("span", { class: "name" }, name),
      h("span", { class: "tag" }, distribution(exchange.distribution, exchange.keys)),
      exchange.retain && h("span", { class: "tag" }, "retained"),
    ];
    const aside = [
      h("span", {}, "Fed by ", exchange.query_id ? queryLink(exchange.query_id) : "uploads"),
      gauge("Buffer", ratio(used, limit), { text: `${bytes(used)} of ${bytes(limit)}` }),
    ];
    const all = expanded.has(name);
    const onclick = () => {
      if (!expanded.delete(name)) expanded.add(name);
      redraw();
    };
    const more = all ? "Show fewer" : `Show all ${plural(partitions.length, "partition")}`;
    const shown = all ? partitions : partitions.slice(0, FIRST_PARTITIONS);
    return panel(
      { key: name, class: "exchange" },
      title,
      aside,
      exchange.error ? failure(exchange.error) : null,
      table(columns(exchange), shown, (row) => row.partition),
      partitions.length > FIRST_PARTITIONS && h("button", { class: "more", onclick }, more),
    );
  }

  function view() {
    if (exchanges.length > 0) return [heading("Exchanges"), exchanges.map(card)];
    const advice = "A named exchange splits a query's result among Flight clients.";
    const command = "CREATE EXCHANGE parts PARTITION BY HASH (k) INTO 4 AS SELECT * FROM t";
    return [heading("Exchanges"), empty("No named exchanges", advice, command)];
  }

  async function load() {
    exchanges = await getExchanges();
  }

  return { title: "Exchanges", tab: "Exchanges", load, view };
}
