// Which runs are listed, and which are selected for comparing.

import { address, amend, linkTo, toggleIn } from "./address.js";
import { h } from "./dom.js";
import { badge, HEALTH_ORDER, toggle } from "./parts.js";
import { whole } from "./wording.js";

export const MOST_PICKED = 32;
const STATES = ["waiting", "running", "stalled", "unfinished", "finished", "crashed", "stopped", "abandoned"];

const typedWords = () => (address.q ?? "").toLowerCase().split(/\s+/).filter(Boolean);

/** A health or a state means just that, and several of one kind mean any of them. Other words must all be found. */
export function filtered(cards) {
  const words = typedWords();
  const [healths, states] = [HEALTH_ORDER, STATES].map((kind) => words.filter((word) => kind.includes(word)));
  const others = words.filter((word) => !healths.includes(word) && !states.includes(word));
  const isAnyOf = (wanted, value) => !wanted.length || wanted.includes(value);
  return cards.filter((card) => {
    const text = [card.name, ...card.terms, ...card.flags].join(" ").toLowerCase();
    return isAnyOf(healths, card.health) && isAnyOf(states, card.state) && others.every((word) => text.includes(word));
  });
}

export function countWith(cards, health) {
  return cards.filter((card) => card.health === health).length;
}

export function filtersView(cards) {
  const words = typedWords();
  const healthToggle = (health) => {
    const [isOn, count] = [words.includes(health), countWith(cards, health)];
    const choose = () => amend({ q: (isOn ? words.filter((word) => word !== health) : [...words, health]).join(" ") });
    return (isOn || count > 0) && toggle(isOn, choose, badge(health), h("b", null, whole(count)));
  };
  return h("div.filters", null, HEALTH_ORDER.map(healthToggle), searchBox());
}

export function searchBox() {
  return h("input.run-filter", {
    type: "search",
    placeholder: "Name, health, state, rule",
    "aria-label": "Filter runs",
    value: address.q ?? "",
    oninput: (event) => amend({ q: event.target.value }),
  });
}

export function showAllButton(label) {
  return toggle(false, () => amend({ q: null }), label);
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

export function selectionBar() {
  const count = address.pick.length;
  return (
    count > 0 &&
    h(
      "div.selection",
      null,
      h("span", null, `${count} selected`),
      count > 1
        ? h("a.toggle.primary", { href: linkTo({ view: "compare" }) }, "Compare")
        : h("span.soft", null, "Select another"),
      h("button.link", { type: "button", onclick: () => amend({ pick: [] }) }, "Clear"),
    )
  );
}
