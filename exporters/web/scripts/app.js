// Draws the view that the address names, and looks after scroll, focus and keys as the reader moves between views.

import { address, amend, linkTo, MOST_PICKED, readAddress } from "./address.js";
import { compareView } from "./compare.js";
import { h, patch } from "./dom.js";
import { connection, isLive, useOverview } from "./feed.js";
import { filtered } from "./filter.js";
import { closeForm } from "./forms.js";
import { drawTab, headerView, setTab } from "./header.js";
import { overviewView } from "./overview.js";
import { forgetUnasked, refreshAll } from "./resources.js";
import { runPageView } from "./run.js";
import { report } from "./saved.js";
import { takeSecretFromAddress } from "./secret.js";
import { drawWith, freshViewState, state, update } from "./state.js";
import { summaryView } from "./summary.js";

const CLOCK_MS = 1000;
const LIST_VIEWS = { summary: summaryView, compare: compareView };

const app = document.getElementById("app");
const scrolls = new Map(); // of each list that has been left
let arrival = null; // how to place scroll and focus, once the new view is there

const viewName = () => (address.run == null ? (Object.hasOwn(LIST_VIEWS, address.view) ? address.view : "runs") : null);

function draw() {
  try {
    const overview = useOverview();
    const view = overview && (address.run != null ? runPageView : (LIST_VIEWS[viewName()] ?? overviewView))(overview);
    patch(app, headerView(overview), h("div.content", { class: connection().fault && "stale" }, view));
    drawTab(overview);
    forgetUnasked();
    if (arrival && view && !app.querySelector("main > p.absent")) arrive();
  } catch (error) {
    // A page that froze on its last picture would go on saying that all is well.
    patch(app, h("p.banner.critical", { role: "alert" }, `This page cannot show the data (${error}). Try reloading.`));
    setTab("Error · rollwatch", "unknown");
    reportError(error);
  }
}

function linkOfRun(name) {
  return [...app.querySelectorAll("[data-run]")].find((link) => link.dataset.run === name);
}

function arrive() {
  const { scroll, fromRun } = arrival;
  arrival = null;
  scrollTo(0, scroll);
  app.querySelector(".rail [aria-current]")?.scrollIntoView({ block: "nearest" });
  if (!app.querySelector(".rail:focus-within")) (linkOfRun(fromRun) ?? app.querySelector("h1"))?.focus();
}

function onAddress() {
  const [lastView, fromRun] = [viewName(), address.run];
  if (lastView) scrolls.set(lastView, scrollY);
  readAddress();
  if (isLive) takeSecretFromAddress();
  if (viewName() === lastView && address.run === fromRun) return update();
  arrival = { scroll: scrolls.get(viewName()) ?? 0, fromRun };
  update(freshViewState());
}

function onKey(event) {
  const cards = useOverview()?.cards;
  if (event.key === "Escape" && state.form) return closeForm();
  const isTyping = event.target.matches("input:not([type=checkbox]), select, form *");
  if (event.ctrlKey || event.metaKey || event.altKey || isTyping || !cards) return;
  if (event.key === "/") {
    event.preventDefault();
    app.querySelector(".search-box")?.focus();
  } else if (event.key === "Escape" && address.run != null) {
    location.hash = linkTo();
  } else if (event.key === "j" || event.key === "k") {
    const shown = filtered(cards);
    const next = shown[shown.findIndex(({ name }) => name === address.run) + (event.key === "j" ? 1 : -1)];
    if (next) location.hash = linkTo({ run: next.name });
  }
}

/** A report opens on what it was made for. One of a single run has no overview worth stopping at. */
function openReport({ opens_on: view, names }) {
  if (view === "compare") amend({ view, pick: names.slice(0, MOST_PICKED) });
  else if (view === "summary") amend({ view });
  else if (names.length === 1) amend({ run: names[0] });
}

drawWith(draw);
readAddress();
history.scrollRestoration = "manual";
addEventListener("hashchange", onAddress);
addEventListener("keydown", onKey);
if (isLive) {
  takeSecretFromAddress();
  setInterval(() => update(), CLOCK_MS);
  document.addEventListener("visibilitychange", () => document.hidden || refreshAll());
} else if (!location.hash) {
  openReport(report);
}
update();
