// A window onto a drawing, which can be fitted, zoomed and panned by mouse or keyboard. Panning is
// the browser's own scrolling, so touch, the arrow keys and the focus work as they do anywhere.

/** @import {Child} from "./dom.js" */
import { h } from "./dom.js";
import { percent } from "./format.js";

/** Around the drawing, in pixels. */
export const MARGIN = 12;
const LOWEST = 200;
const STEP = 1.4;
const LARGEST_SCALE = 2;
/** Below this scale a card's text cannot be read, so it shows only its number. */
const FAR_SCALE = 0.62;
/** A press that moves fewer pixels than this is a click. */
const SHORTEST_DRAG = 4;

/** @param {() => void} redraw */
export function viewport(redraw) {
  /** `null` while the drawing is fitted. @type {number | null} */
  let chosenScale = null;
  let fittingScale = 1;
  /** @type {{x: number, y: number, left: number, top: number} | null} */
  let press = null;

  const scale = () => chosenScale ?? fittingScale;

  /**
   * Keeps a point of the drawing where it is: the one under the pointer, or else the selected card.
   * @param {number} wanted
   * @param {{x: number, y: number}} [pointer]
   */
  function zoomTo(wanted, pointer) {
    const frame = document.querySelector(".viewport");
    const canvas = frame?.firstElementChild;
    if (!frame || !canvas) return;
    const point = pointer ?? focalPoint(frame);
    const before = canvas.getBoundingClientRect();
    chosenScale = wanted <= fittingScale * 1.001 ? null : Math.min(LARGEST_SCALE, wanted);
    redraw();
    const after = canvas.getBoundingClientRect();
    const growth = after.width / before.width;
    frame.scrollLeft += after.left + (point.x - before.left) * growth - point.x;
    frame.scrollTop += after.top + (point.y - before.top) * growth - point.y;
  }

  const zoomIn = () => zoomTo(scale() * STEP);
  const zoomOut = () => zoomTo(scale() / STEP);
  const zoomToFit = () => zoomTo(fittingScale);
  /** @type {Record<string, () => void>} */
  const keys = { "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: zoomToFit };

  /** @param {Event} event */
  function onkeydown(event) {
    const { key, ctrlKey, metaKey } = /** @type {KeyboardEvent} */ (event);
    if (!ctrlKey && !metaKey) keys[key]?.();
  }

  /** A pinch arrives as the wheel with Ctrl. The wheel alone scrolls. @param {Event} event */
  function onwheel(event) {
    const { ctrlKey, metaKey, deltaY, x, y } = /** @type {WheelEvent} */ (event);
    if (!ctrlKey && !metaKey) return;
    event.preventDefault();
    zoomTo(scale() * Math.exp(-deltaY / 300), { x, y });
  }

  /** @param {Event} event */
  function onpointerdown(event) {
    const { pointerType, button, x, y } = /** @type {PointerEvent} */ (event);
    const { scrollLeft: left, scrollTop: top } = /** @type {Element} */ (event.currentTarget);
    press = pointerType === "mouse" && button === 0 ? { x, y, left, top } : null;
  }

  /** @param {Event} event */
  function onpointermove(event) {
    const { buttons, pointerId, x, y } = /** @type {PointerEvent} */ (event);
    const frame = /** @type {Element} */ (event.currentTarget);
    if (buttons === 0) press = null;
    if (!press || Math.hypot(x - press.x, y - press.y) < SHORTEST_DRAG) return;
    // The capture also keeps the end of the drag from being a click on a card.
    frame.setPointerCapture(pointerId);
    frame.scrollTo(press.left + press.x - x, press.top + press.y - y);
  }

  /**
   * @param {{width: number, height: number, scale: number}} drawing `scale` is the one that fits.
   * @param {Child} content
   */
  function view(drawing, content) {
    fittingScale = drawing.scale;
    const frame = {
      class: "viewport",
      tabindex: 0,
      role: "group",
      "aria-label": "The plan. Plus and minus zoom, and 0 fits it.",
      "data-zoomed": chosenScale !== null,
      "data-far": scale() < FAR_SCALE,
      "--height": `${Math.max(LOWEST, Math.ceil(drawing.height * fittingScale) + 2 * MARGIN)}px`,
      "--margin": `${MARGIN}px`,
      onkeydown,
      onwheel,
      onpointerdown,
      onpointermove,
    };
    const canvas = {
      class: "canvas",
      "--scale": scale(),
      "--full-width": `${drawing.width}px`,
      "--full-height": `${drawing.height}px`,
    };
    return h("div", frame, h("div", canvas, content));
  }

  /** Call it after `view`. */
  function controls() {
    return h(
      "div",
      { class: "zoom" },
      h("button", { "aria-label": "Zoom out", onclick: zoomOut }, "−"),
      h("span", { class: "reading" }, percent(scale())),
      h("button", { "aria-label": "Zoom in", onclick: zoomIn }, "+"),
      h("button", { onclick: zoomToFit }, "Fit"),
    );
  }

  return { view, controls };
}

/** The middle of the selected card if that is in view, and else of the frame. @param {Element} frame */
function focalPoint(frame) {
  const box = frame.getBoundingClientRect();
  const card = frame.querySelector('[aria-pressed="true"]')?.getBoundingClientRect() ?? box;
  const x = card.left + card.width / 2;
  const y = card.top + card.height / 2;
  if (x > box.left && x < box.right && y > box.top && y < box.bottom) return { x, y };
  return { x: box.left + box.width / 2, y: box.top + box.height / 2 };
}

/** Brings the selected card into the frame if it is outside, and leaves the page where it is. */
export function panToSelected() {
  const frame = document.querySelector(".viewport");
  const card = frame?.querySelector('[aria-pressed="true"]')?.getBoundingClientRect();
  if (!frame || !card) return;
  const box = frame.getBoundingClientRect();
  if (card.left < box.left || card.right > box.right) {
    frame.scrollLeft += (card.left + card.right - box.left - box.right) / 2;
  }
  if (card.top < box.top || card.bottom > box.bottom) {
    frame.scrollTop += (card.top + card.bottom - box.top - box.bottom) / 2;
  }
}
