// Whatever is worth reloading or sharing lives after the # of the address.

import { update } from "./state.js";

const LISTS = ["pick", "chart", "log", "linear"];
const TEXTS = ["view", "run", "q", "sort", "zoom", "attempt", "raw", "find", "steps", "order", "split", "skip", "each"];
const KEPT_BETWEEN_VIEWS = ["q", "pick", "sort", "raw"];

export const MOST_PICKED = 32;
export const GROUPS_A_PAGE = 10; // of samples, as the daemon serves them
export const address = {};

export function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const name of TEXTS) address[name] = given.get(name);
  for (const name of LISTS) address[name] = [...new Set(given.getAll(name))];
}

function hashOf(fields) {
  const pairs = [...TEXTS, ...LISTS].flatMap((name) => [fields[name] ?? []].flat().map((value) => [name, value]));
  return `#${new URLSearchParams(pairs.filter(([, value]) => value !== ""))}`;
}

/** The link to another view. The filter and the selection go along, and the zoom does not. */
export function linkTo(fields = {}) {
  return hashOf({ ...Object.fromEntries(KEPT_BETWEEN_VIEWS.map((name) => [name, address[name]])), ...fields });
}

/** Changes this view without a step in the history, so that Back still leaves it. */
export function amend(fields) {
  history.replaceState(history.state, "", hashOf({ ...address, ...fields }));
  readAddress();
  update();
}

export function toggleIn(list, item) {
  const items = address[list];
  amend({ [list]: items.includes(item) ? items.filter((other) => other !== item) : [...items, item] });
}

export const chosenAttempt = (attempts) => attempts.find(({ number }) => String(number) === address.attempt);

/** The first and last step, or null. */
export function zoomed() {
  const [, from, to] = (address.zoom?.match(/^(\d{1,12})-(\d{1,12})$/) ?? []).map(Number);
  return from < to ? [from, to] : null;
}
