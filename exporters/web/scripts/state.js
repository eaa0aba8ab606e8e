// What the reader is doing that is not worth an address. Views are functions of this, the address and the resources.

export const state = {
  wholeLists: [], // the names of those that are listed to their end
  ...freshViewState(),
};

/** What belongs to one view, and is dropped when another opens. */
export function freshViewState() {
  return {
    hoverStep: null,
    dragFrom: null,
    dragTo: null,
    isolated: {},
    keySearch: "",
    form: null,
    notice: null,
  };
}

let draw = null;
let pendingFrame = null;

export function drawWith(drawPage) {
  draw = drawPage;
}

export function update(changes = {}) {
  Object.assign(state, changes);
  cancelAnimationFrame(pendingFrame);
  // A hidden tab gets no frames, yet its title and icon must keep up.
  if (document.hidden) queueMicrotask(draw);
  else pendingFrame = requestAnimationFrame(draw);
}
