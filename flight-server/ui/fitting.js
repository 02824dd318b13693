// Chooses how to draw a plan so that all of it is in view: the largest cards that fit, beside the
// selected stage's panel if possible, and cut into as few pieces as that allows.

/** @import {Fragment} from "./api.js" */
/** @import {Forest, Piece} from "./layout.js" */
import { cutUp, forestOf } from "./layout.js";

/**
 * A size of card, in pixels. `gap` lies between two rows, `sink` is the label above a piece, and
 * `headroom` lies between that and the piece's top row.
 * @typedef {object} Size
 * @property {"roomy" | "dense" | "compact"} name
 * @property {number} card
 * @property {number} gap
 * @property {number} sink
 * @property {number} headroom
 * @property {number} narrowest Of a column.
 * @property {number} widest
 */

/**
 * @typedef {{width: number, height: number}} Room
 * @typedef {Piece & {firstColumn: number, top: number}} PlacedPiece
 */

/**
 * @typedef {object} Drawing
 * @property {Size} size
 * @property {PlacedPiece[]} pieces
 * @property {number} pitch A column's width.
 * @property {number} width
 * @property {number} height
 * @property {number} scale At which all of it fits its room; at most 1.
 */

/** @type {Size} */
const ROOMY = {
  name: "roomy",
  card: 90,
  gap: 40,
  sink: 28,
  headroom: 34,
  narrowest: 210,
  widest: 270,
};
/** @type {Size} */
const DENSE = {
  name: "dense",
  card: 68,
  gap: 34,
  sink: 24,
  headroom: 26,
  narrowest: 176,
  widest: 270,
};
/** @type {Size} */
const COMPACT = {
  name: "compact",
  card: 37,
  gap: 22,
  sink: 17,
  headroom: 15,
  narrowest: 128,
  widest: 200,
};

const BETWEEN_PIECES = 7;
/** Below this scale, another way to draw the plan is better. */
const SMALLEST_READABLE = 0.9;
/** A cut costs the reader about as much as type that is smaller by this share. */
const COST_OF_A_CUT = 0.004;
const ROW_LIMITS = [Infinity, 24, 18, 14, 12, 10, 9, 8, 7, 6, 5, 4, 3];

/**
 * @param {Fragment[]} fragments
 * @param {Room} beside What is left beside the selected stage's panel.
 * @param {Room} whole The page's whole width.
 * @returns {{drawing: Drawing, isWide: boolean}}
 */
export function fit(fragments, beside, whole) {
  const forest = forestOf(fragments);
  const uncut = cutUp(forest, Infinity, Infinity);
  for (const size of [ROOMY, DENSE, COMPACT]) {
    const columns = Math.floor(beside.width / size.narrowest / SMALLEST_READABLE);
    const drawing = pack(uncut, columns, size, beside);
    if (drawing.scale >= SMALLEST_READABLE) return { drawing, isWide: false };
  }
  const drawing = bestCut(forest, fragments.length, beside);
  if (drawing.scale >= SMALLEST_READABLE) return { drawing, isWide: false };
  return { drawing: bestCut(forest, fragments.length, whole), isWide: true };
}

/**
 * @param {Forest} forest
 * @param {number} fragments How many there are.
 * @param {Room} room
 */
function bestCut(forest, fragments, room) {
  const fewestColumns = Math.max(2, Math.floor(room.width / COMPACT.narrowest));
  const mostColumns = fewestColumns + 2 * Math.sqrt(fragments);
  const drawings = [];
  for (let columns = fewestColumns; columns <= mostColumns; columns++) {
    for (const rows of ROW_LIMITS) {
      drawings.push(pack(cutUp(forest, rows, columns), columns, COMPACT, room));
    }
  }
  /** @param {Drawing} drawing */
  const merit = ({ scale, pieces }) => scale * (1 - COST_OF_A_CUT) ** pieces.length;
  return drawings.reduce((best, next) => (merit(next) > merit(best) ? next : best));
}

/** From the top of its piece. @param {Size} size @param {number} row */
export const rowTop = ({ sink, headroom, card, gap }, row) => sink + headroom + row * (card + gap);

/**
 * Puts each piece as high up as it can go, and then as far left.
 * @param {Piece[]} pieces
 * @param {number} columns
 * @param {Size} size
 * @param {Room} room
 * @returns {Drawing}
 */
function pack(pieces, columns, size, room) {
  const length = Math.max(columns, ...pieces.map((piece) => piece.columns));
  const freeFrom = Array.from({ length }, () => 0);
  const placed = pieces.map((piece) => {
    const tops = Array.from({ length: length - piece.columns + 1 }, (_, first) =>
      Math.max(...freeFrom.slice(first, first + piece.columns)),
    );
    const top = Math.min(...tops);
    const firstColumn = tops.indexOf(top);
    const bottom = top + rowTop(size, piece.rows - 1) + size.card;
    freeFrom.fill(bottom + BETWEEN_PIECES, firstColumn, firstColumn + piece.columns);
    return { ...piece, firstColumn, top };
  });
  const used = freeFrom.findLastIndex((top) => top > 0) + 1;
  const height = Math.max(...freeFrom) - BETWEEN_PIECES;
  const scale = Math.min(1, room.height / height, room.width / (used * size.narrowest));
  const pitch = Math.min(size.widest, room.width / scale / used);
  return { size, pieces: placed, pitch, width: used * pitch, height, scale };
}
