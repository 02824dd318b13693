// Draws the stage tree: a card for each fragment with its output buffer on top, and an edge up to
// its consumer that is as thick as the bytes it has put on the network.

/** @import {Fragment, Query} from "./api.js" */
/** @import {Drawing, PlacedPiece} from "./fitting.js" */
/** @import {Place, Sink} from "./layout.js" */
import { isLive } from "./api.js";
import { h } from "./dom.js";
import { rowTop } from "./fitting.js";
import { bytes, distribution, duration, exact, percent, plural, ratio } from "./format.js";
import { isBottleneck, longestWorkMs, routing, stateOf, summary } from "./fragments.js";
import { badge, gauge } from "./widgets.js";

const THINNEST_EDGE = 1.5;
const THICKEST_EDGE = { roomy: 14, dense: 12, compact: 5 };
/** Of a card's text: the mean width of a letter, and what a column loses to margins. */
const LETTER_WIDTH = 6.6;
const CARD_MARGINS = 30;
/** In a narrower column an edge's label has room only for its bytes. */
const NARROWEST_WITH_ROUTING = 156;

/**
 * @param {Query} query
 * @param {Drawing} drawing
 * @param {number} selected
 * @param {(id: number) => void} select
 */
export function stageTree(query, { size, pieces, pitch, width, height }, selected, select) {
  const isCompact = size.name === "compact";
  const most = Math.max(...query.fragments.map(({ stats }) => stats?.network_bytes ?? 0));
  /** @param {Place} place */
  const fragmentAt = ({ id }) => /** @type {Fragment} */ (query.fragments[id]);
  /** @param {PlacedPiece} piece @param {Place} place */
  const middleOf = (piece, place) => (piece.firstColumn + place.column + 0.5) * pitch;
  /** @param {PlacedPiece} piece @param {Place} place */
  const topOf = (piece, { row }) => piece.top + rowTop(size, row);

  /** @param {PlacedPiece} piece @param {Place} place */
  function course(piece, place) {
    const from = middleOf(piece, place);
    const foot = topOf(piece, place);
    if (!place.consumer) return `M${from} ${foot}v${-size.headroom}`;
    const head = foot - size.gap;
    const above = middleOf(piece, place.consumer);
    // Small cards leave no room for curves, so siblings share a line under their consumer.
    if (isCompact) return `M${from} ${foot}V${head + 5}H${above}V${head}`;
    // Edges reach their consumer side by side, in the order of its sources.
    const siblings = fragmentAt(place.consumer).sources;
    const to = above + ((siblings.indexOf(place.id) + 0.5) / siblings.length - 0.5) * 0.5 * pitch;
    const bend = foot - size.gap * 0.4;
    const waist = foot - size.gap * 0.8;
    return `M${from} ${foot}V${bend}C${from} ${waist - 6} ${to} ${waist + 6} ${to} ${head}`;
  }

  /** @param {PlacedPiece} piece @param {Place} place */
  function edge(piece, place) {
    const fragment = fragmentAt(place);
    // The square root keeps a small edge visible beside one a hundred times its size.
    const weight = Math.sqrt(ratio(fragment.stats?.network_bytes ?? 0, most));
    const thickness = THINNEST_EDGE + weight * (THICKEST_EDGE[size.name] - THINNEST_EDGE);
    return h("path", {
      key: place.id,
      "data-edge": place.id,
      "data-state": stateOf(query, fragment),
      "data-blamed": query.verdict?.cause === "network" && query.verdict.fragment === place.id,
      d: course(piece, place),
      "stroke-width": thickness.toFixed(1),
    });
  }

  /** The label above a piece spans its top row. @param {PlacedPiece} piece */
  function sink(piece) {
    const tops = piece.places.filter(({ row }) => row === 0).map((top) => middleOf(piece, top));
    const left = Math.min(...tops);
    const right = Math.max(...tops);
    const text = sinkText(query, piece.sink, tops.length);
    const props = {
      key: `sink ${piece.places[0]?.id}`,
      class: "sink clip",
      title: text,
      "data-kind": piece.sink.kind,
      "--left": `${(left + right) / 2}px`,
      "--top": `${piece.top}px`,
      "--span": `${right - left}px`,
      "--most": `${(pieces.length > 1 ? piece.columns : piece.columns + 0.5) * pitch - 8}px`,
    };
    const consumer = piece.sink.fragment;
    if (consumer === undefined) return h("div", props, text);
    return h("button", { ...props, onclick: () => select(consumer) }, text);
  }

  /** @param {PlacedPiece} piece @param {Place} place */
  function stage(piece, place) {
    const fragment = fragmentAt(place);
    const { id, stats } = fragment;
    const at = { "--left": `${middleOf(piece, place)}px`, "--top": `${topOf(piece, place)}px` };
    const props = {
      ...at,
      key: `stage ${id}`,
      class: "stage",
      "data-fragment": id,
      "data-state": stateOf(query, fragment),
      "data-blamed": isBottleneck(query, fragment),
      "aria-pressed": String(id === selected),
      title: `Fragment ${id}: ${summary(fragment)}`,
      onclick: () => select(id),
    };
    const flow = { ...at, key: `flow ${id}`, class: "flow", "data-flow": id };
    const label = [
      h("span", {}, routing(fragment)),
      stats && h("strong", {}, bytes(stats.network_bytes)),
    ];
    const mostChars = (pitch - CARD_MARGINS) / LETTER_WIDTH;
    return [
      h("div", { ...flow, title: flowTitle(fragment) }, label),
      h("button", props, card(query, fragment, isCompact, mostChars)),
    ];
  }

  const props = {
    class: "tree",
    "data-size": size.name,
    "data-narrow": pitch < NARROWEST_WITH_ROUTING,
    "--pitch": `${pitch}px`,
    "--card-height": `${size.card}px`,
    "--sink-height": `${size.sink}px`,
  };
  const edges = pieces.flatMap((piece) => piece.places.map((place) => edge(piece, place)));
  const cards = pieces.map((piece) => [sink(piece), piece.places.map((it) => stage(piece, it))]);
  return h("div", props, h("svg", { width, height, "aria-hidden": "true" }, edges), cards);
}

/**
 * @param {Query} query
 * @param {Sink} sink
 * @param {number} producers
 */
function sinkText(query, { kind, fragment }, producers) {
  switch (kind) {
    case "result":
      return `Client · ${plural(query.rows, "row")}`;
    case "exchange":
      return `Exchange ${query.exchange} · ${plural(query.rows, "row")}`;
    case "idle":
      return "Awaits the end";
    case "subquery":
      return producers > 1 ? "Scalar subqueries" : "Scalar subquery";
    case "kept":
      return "Kept for reuse";
    case "fragment":
      return `To fragment ${fragment}`;
  }
}

/** @param {Fragment} fragment */
function flowTitle(fragment) {
  const { output_keys, stats } = fragment;
  const kind = distribution(routing(fragment), output_keys);
  if (!stats) return kind;
  const moved = `${exact(stats.output_rows)} rows, ${bytes(stats.output_bytes)} in memory`;
  return `${kind}: ${moved}, ${bytes(stats.network_bytes)} on the network`;
}

/**
 * @param {Query} query
 * @param {Fragment} fragment
 * @param {boolean} isCompact
 * @param {number} mostChars
 */
function card(query, fragment, isCompact, mostChars) {
  const { id, tasks, stats } = fragment;
  const peak = stats ? ratio(stats.buffer_peak_bytes, stats.buffer_limit_bytes) : 0;
  const label = `Buffer of fragment ${id}`;
  // An ended query's buffers are all empty, so each shows how full it once was.
  const buffer = isLive(query)
    ? gauge(label, stats?.buffer_fill ?? 0)
    : gauge(label, 0, { text: `peak ${percent(Math.min(1, peak))}`, peak });
  const work = [plural(tasks, "task"), stats && plural(stats.output_rows, "row")];
  const name = h("strong", {}, h("span", { class: "noun" }, "Fragment "), id);
  // On a large plan that has ended, every card would have the same state.
  const status =
    isCompact && !isLive(query) && stats
      ? h("span", { class: "worked" }, duration(longestWorkMs(fragment)))
      : badge(stateOf(query, fragment));
  return [
    h("span", { class: "buffer" }, buffer),
    h("span", { class: "title" }, name, status),
    h("span", { class: "does clip" }, summary(fragment, mostChars)),
    h("span", { class: "work clip" }, work.filter(Boolean).join(" · ")),
  ];
}
