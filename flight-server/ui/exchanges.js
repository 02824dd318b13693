// The page that lists the named exchanges, those in trouble first, or shows one of them.

/** @import {Exchange} from "./api.js" */
/** @import {Page} from "./main.js" */
import { getExchanges } from "./api.js";
import { h } from "./dom.js";
import { bytes, distribution, plural, ratio } from "./format.js";
import { attentionNotices, census, inOrder, partitionTable } from "./partitions.js";
import { empty, failure, gauge, heading, panel, queryLink, searchBox, tag } from "./widgets.js";

/** An exchange may have thousands of partitions; the rest are one click away. */
const FIRST_PARTITIONS = 16;

/** @param {Exchange} exchange */
const isInTrouble = ({ error, attention }) => Boolean(error) || attention.length > 0;

/**
 * @param {string | null} only The name of the one exchange to show.
 * @param {() => void} redraw
 * @returns {Page}
 */
export function exchangesPage(only, redraw) {
  /** @type {Exchange[]} */
  let exchanges = [];
  /** @type {Set<string>} */
  const expanded = new Set();
  /** By exchange. @type {Map<string, string>} */
  const filters = new Map();

  /** @param {Exchange} exchange */
  function card(exchange) {
    const { name, buffered_bytes: used, buffer_limit_bytes: limit } = exchange;
    const title = [
      h("span", { class: "name" }, name),
      tag(distribution(exchange.distribution, exchange.keys)),
      exchange.retain && tag("retained"),
    ];
    const aside = [
      h("span", {}, "Fed by ", exchange.query_id ? queryLink(exchange.query_id) : "uploads"),
      gauge("Buffer", ratio(used, limit), { text: `${bytes(used)} of ${bytes(limit)}` }),
    ];
    const filter = filters.get(name) ?? "";
    const search = searchBox("Find by number, state or node", filter, (text) => {
      filters.set(name, text);
      redraw();
    });
    const found = inOrder(exchange, filter.trim().toLowerCase());
    const all = expanded.has(name);
    const onclick = () => {
      if (!expanded.delete(name)) expanded.add(name);
      redraw();
    };
    const more = all ? "Show fewer" : `Show all ${plural(found.length, "partition")}`;
    const shown = all ? found : found.slice(0, FIRST_PARTITIONS);
    const isLarge = exchange.partitions.length > FIRST_PARTITIONS;
    return panel(
      { key: name, class: "exchange" },
      title,
      aside,
      attentionNotices(exchange),
      exchange.error ? failure(exchange.error) : null,
      h("div", { class: "census" }, census(exchange), isLarge && search),
      found.length > 0
        ? partitionTable(exchange, shown)
        : h("p", { class: "nothing" }, "No partition matches."),
      found.length > FIRST_PARTITIONS && h("button", { class: "more", onclick }, more),
    );
  }

  function view() {
    const toAll = only !== null && h("a", { href: "#/exchanges" }, "See all exchanges");
    const shown = exchanges.filter(({ name }) => only === null || name === only);
    shown.sort((a, b) => Number(isInTrouble(b)) - Number(isInTrouble(a)));
    if (shown.length > 0) return [heading("Exchanges", toAll), shown.map(card)];
    if (only !== null) {
      return [
        heading(only),
        empty("No such exchange", ["It was dropped, or has expired. ", toAll]),
      ];
    }
    const advice = "A named exchange splits a query's result among Flight clients.";
    const command = "CREATE EXCHANGE parts PARTITION BY HASH (k) INTO 4 AS SELECT * FROM t";
    return [heading("Exchanges"), empty("No named exchanges", advice, command)];
  }

  async function load() {
    exchanges = await getExchanges();
  }

  return { title: "Exchanges", tab: "Exchanges", load, view };
}
