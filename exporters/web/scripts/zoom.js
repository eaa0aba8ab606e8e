// Zooming and reading by mouse, finger and keyboard. All the charts of a view share one zoom and one cursor.

import { address, amend } from "./address.js";
import { h } from "./dom.js";
import { toggle } from "./parts.js";
import { state, update } from "./state.js";
import { extent, stepsAround } from "./traces.js";
import { whole } from "./wording.js";

const FEWEST_STEPS = 2;
const SHORTEST_DRAG = 0.025; // of the chart's width; anything less is a click or a tap

/** The range keeps its width, and slides to lie within the run. */
function zoomTo(from, to, { first, last }) {
  const width = Math.max(Math.round(to - from), FEWEST_STEPS);
  const start = Math.max(Math.min(Math.round(from), last - width), first);
  amend({ zoom: width >= last - first ? null : `${start}-${start + width}` });
}

function scaleBy(factor, frame) {
  const { low, high } = frame.x;
  const centre = state.hoverStep >= low && state.hoverStep <= high ? state.hoverStep : null;
  const [middle, half] = [centre ?? (low + high) / 2, (factor * (high - low)) / 2];
  zoomTo(middle - half, middle + half, frame);
}

function pan(direction, frame) {
  const { low, high } = frame.x;
  const shift = direction * Math.ceil((high - low) / 2);
  zoomTo(low + shift, high + shift, frame);
}

const showAll = () => amend({ zoom: null });

export function zoomControls(frame) {
  const { zoom } = frame;
  // Not `disabled`, which would drop the focus of whoever has just zoomed out.
  const button = (sign, label, onclick, isUseful = true) =>
    h(
      "button.toggle",
      { type: "button", "aria-label": label, title: label, "aria-disabled": !isUseful && "true", onclick },
      sign,
    );
  return h(
    "div.controls",
    null,
    zoom ? toggle(true, showAll, `Steps ${zoom.map(whole).join("–")} ×`) : h("span.soft.hint", null, "drag to zoom"),
    h(
      "span.joined",
      null,
      button("‹", "Earlier steps", () => pan(-1, frame), zoom),
      button("−", "Zoom out", () => scaleBy(2, frame), zoom),
      button("+", "Zoom in", () => scaleBy(0.5, frame)),
      button("›", "Later steps", () => pan(1, frame), zoom),
    ),
    toggle(!address.raw, () => amend({ raw: address.raw ? null : "1" }), "Smooth"),
  );
}

/** The cursor rests only on steps that the chart has. A finger's read-out stays after it lifts. */
export function plotHandlers(frame, pieces) {
  const { x } = frame;
  const positionOf = (event) => {
    const box = event.currentTarget.querySelector("svg").getBoundingClientRect();
    return x.low + Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1) * (x.high - x.low);
  };
  const nearest = (position) =>
    stepsAround(pieces, position).find((step) => step >= x.low && step <= x.high) ?? Math.round(position);
  return {
    onpointermove: (event) => update({ hoverStep: nearest(positionOf(event)), dragTo: positionOf(event) }),
    onpointerleave: (event) => void (event.pointerType === "touch" || update({ hoverStep: null })),
    onpointercancel: () => update({ hoverStep: null, dragFrom: null }),
    ondblclick: showAll,
    onpointerdown(event) {
      if (event.button !== 0) return;
      const position = positionOf(event);
      event.currentTarget.setPointerCapture(event.pointerId);
      update({ hoverStep: nearest(position), dragFrom: position, dragTo: position });
    },
    onpointerup(event) {
      if (state.dragFrom == null) return;
      const [from, to] = extent([state.dragFrom, positionOf(event)]);
      update({ dragFrom: null });
      if (to - from >= SHORTEST_DRAG * (x.high - x.low)) zoomTo(Math.round(from), Math.round(to), frame);
    },
    onkeydown: (event) => onKey(event, frame, pieces, nearest),
  };
}

function onKey(event, frame, pieces, nearest) {
  const { low, high } = frame.x;
  const walk = (direction) => {
    if (event.shiftKey) return pan(direction, frame);
    if (state.hoverStep == null) return update({ hoverStep: nearest(direction > 0 ? low : high) });
    const beyond = stepsAround(pieces, state.hoverStep + direction / 2);
    const step = beyond.find((one) => direction * (one - state.hoverStep) > 0) ?? state.hoverStep;
    if (step < low || step > high) zoomTo(step - (high - low) / 2, step + (high - low) / 2, frame);
    update({ hoverStep: step });
  };
  const action = {
    ArrowLeft: () => walk(-1),
    ArrowRight: () => walk(1),
    Home: () => update({ hoverStep: nearest(low) }),
    End: () => update({ hoverStep: nearest(high) }),
    "+": () => scaleBy(0.5, frame),
    "=": () => scaleBy(0.5, frame),
    "-": () => scaleBy(2, frame),
    0: showAll,
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
}
