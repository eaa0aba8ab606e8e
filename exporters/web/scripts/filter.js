// Which runs are listed, and which are selected for comparing.

import { address, amend, linkTo, MOST_PICKED, toggleIn } from "./address.js";
import { h } from "./dom.js";
import { isLive } from "./feed.js";
import { isGlob, matcher } from "./globs.js";
import { muteControls } from "./mutes.js";
import { badge, HEALTH_ORDER, toggle } from "./parts.js";
import { state, update } from "./state.js";
import { whole } from "./wording.js";

const STATES = ["waiting", "running", "stalled", "unfinished", "finished", "crashed", "stopped", "abandoned"];

const typedWords = () => (address.q ?? "").toLowerCase().split(/\s+/).filter(Boolean);

/** A health or a state means just that, and several of one kind mean any of them. Other words must all be found. */
export function filtered(cards) {
  const words = typedWords();
  const [healths, states] = [HEALTH_ORDER, STATES].map((kind) => words.filter((word) => kind.includes(word)));
  const tests = words.filter((word) => !healths.includes(word) && !states.includes(word)).map(testOf);
  const isAnyOf = (wanted, value) => !wanted.length || wanted.includes(value);
  return cards.filter(
    (card) => isAnyOf(healths, card.health) && isAnyOf(states, card.state) && tests.every((test) => test(card)),
  );
}

function testOf(word) {
  if (word === "new") return (card) => card.is_new;
  const matches = isGlob(word) ? matcher(word) : () => false;
  // A number in the filter is a seed or a rate in a name, while every verdict counts something.
  const isOfVerdicts = /^\p{L}{3}/u.test(word);
  return ({ name, rules, terms, flags, action, verdict }) =>
    matches(name.toLowerCase()) ||
    [name, ...rules, ...terms, ...flags, action, isOfVerdicts ? verdict : ""].join(" ").toLowerCase().includes(word);
}

export function countWith(cards, health) {
  return cards.filter((card) => card.health === health).length;
}

export function filtersView(cards, ...more) {
  const words = typedWords();
  const healthToggle = (health) => {
    const [isOn, count] = [words.includes(health), countWith(cards, health)];
    const choose = () => amend({ q: (isOn ? words.filter((word) => word !== health) : [...words, health]).join(" ") });
    return (isOn || count > 0) && toggle(isOn, choose, badge(health), h("b", null, whole(count)));
  };
  return h("div.filters", null, HEALTH_ORDER.map(healthToggle), searchBox(), more);
}

export function searchBox() {
  return h("input.search-box", {
    type: "search",
    placeholder: "Name, glob, state, verdict",
    "aria-label": "Filter runs",
    value: address.q ?? "",
    oninput: (event) => amend({ q: event.target.value }),
  });
}

export function showAllButton(label) {
  return toggle(false, () => amend({ q: null }), label);
}

export const noMatchView = () => h("p.nothing.panel", null, "No run matches. ", showAllButton("Show all runs"));

/** The first `most` items and a button for the rest, until that is pressed for the list of this name. */
export function shortened(name, items, most) {
  if (items.length <= most || state.wholeLists.includes(name)) return [items, null];
  const listAll = () => update({ wholeLists: [...state.wholeLists, name] });
  return [items.slice(0, most), h("p.more", { key: name }, toggle(false, listAll, `Show all ${whole(items.length)}`))];
}

export function pickBox(name) {
  const isPicked = address.pick.includes(name);
  const box = h("input", {
    type: "checkbox",
    "aria-label": `Select ${name}`,
    checked: isPicked,
    disabled: !isPicked && address.pick.length >= MOST_PICKED,
    onchange: () => toggleIn("pick", name),
  });
  return h("label.pick", null, box);
}

export function selectionBar(cards) {
  const count = address.pick.length;
  const muting = isLive && count > 0 && muteControls(cards.filter((card) => address.pick.includes(card.name)));
  return (
    count > 0 &&
    h(
      "div.selection",
      null,
      h("span", null, `${count} selected`),
      count > 1
        ? h("a.toggle.primary", { href: linkTo({ view: "compare" }) }, "Compare")
        : h("span.soft", null, "Select another to compare"),
      muting?.buttons,
      h("button.link", { type: "button", onclick: () => amend({ pick: [] }) }, "Clear"),
      muting?.forms,
    )
  );
}
