// Finds any logged key, and adds a chart of it.

import { address, toggleIn } from "./address.js";
import { chartOfKey } from "./catalogue.js";
import { h } from "./dom.js";
import { toggle } from "./parts.js";
import { state, update } from "./state.js";
import { counted, whole } from "./wording.js";

const KEYS_OFFERED = 60;

/** Of the keys in the address, those that these runs have. */
export function chosenCharts(pages) {
  const keys = keysOf(pages);
  const chosen = address.chart.filter((key) => keys.includes(key));
  return chosen.map((key) => ({
    ...chartOfKey(key),
    id: `chosen ${key}`,
    asLogged: true, // a signal of the same name has its chart already
    onremove: () => toggleIn("chart", key),
  }));
}

function keysOf(pages) {
  return [...new Set(pages.flatMap((page) => [...page.keys, ...page.signals]))];
}

/** The closer to what was typed, the earlier. */
function matching(keys, search) {
  const typed = search.trim();
  const words = typed.toLowerCase().split(/\s+/);
  const found = keys.filter((key) => words.every((word) => key.toLowerCase().includes(word)));
  return typed ? found.sort((a, b) => (b === typed) - (a === typed) || a.length - b.length) : found;
}

export function finderView(pages) {
  const keys = keysOf(pages);
  const found = matching(keys, state.keySearch);
  // Enter can come before the list has been drawn for what was typed.
  const chartFirst = (search) => {
    const [first] = matching(keys, search);
    if (first !== undefined) toggleIn("chart", first);
  };
  const offer = (key) => toggle(address.chart.includes(key), () => toggleIn("chart", key), key);
  return h(
    "details.finder",
    { ontoggle: ({ target }) => void (target.open && target.querySelector("input").focus()) },
    h("summary", null, `Chart any of ${counted(keys.length, "key")}`),
    h("input", {
      type: "search",
      placeholder: "Find a key",
      "aria-label": "Find a key",
      value: state.keySearch,
      oninput: (event) => update({ keySearch: event.target.value }),
      onkeydown: (event) => void (event.key === "Enter" && chartFirst(event.target.value)),
    }),
    h(
      "div.offers",
      null,
      found.slice(0, KEYS_OFFERED).map(offer),
      found.length > KEYS_OFFERED && h("span.soft", null, `and ${whole(found.length - KEYS_OFFERED)} more`),
      !found.length && h("span.soft", null, "No key has that in its name."),
    ),
  );
}
