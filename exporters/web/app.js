// The frame around the views: header, banners, the tab's title and icon, navigation and keys.

const TAB_COLOURS = { critical: "#e0483e", warning: "#d9930d", unknown: "#8a909b", ok: "#2f9e66" };
const app = document.getElementById("app");
let overviewScroll = 0;
let revealedEntry = null;

function draw() {
  try {
    const view = state.runs && (state.openName == null ? overviewView() : runPage());
    patch(app, headerView(), h("div.content", { class: state.fault && "stale" }, view));
    drawTab();
    revealOpenRun();
  } catch (error) {
    // A page that froze on its last picture would go on saying that all is well.
    patch(app, h("p.banner.critical", { role: "alert" }, `This page cannot show the data (${error}). Try reloading.`));
    setTab("Error · rollwatch", "unknown");
    reportError(error);
  }
}

function headerView() {
  const isRunOpen = state.openName != null && state.runs != null;
  const tally = (health) => countWith(health) > 0 && badge(health, `${whole(countWith(health))} ${health}`);
  return h(
    "header",
    null,
    h(
      "div.bar",
      null,
      h("a.brand", { href: "#" }, "rollwatch"),
      isRunOpen && h("a.back", { href: "#" }, "← All runs"),
      h("span.tally", null, isRunOpen && !state.fault && state.runs.length > 1 && HEALTH_ORDER.map(tally)),
      h("span.connection", null, connectionView()),
    ),
    bannerView(),
  );
}

function connectionView() {
  if (!isLive) return "Saved report";
  if (state.fault) return badge("critical", "Offline");
  return state.runs ? badge("ok", "Live") : badge("unknown", "Connecting");
}

function bannerView() {
  if (state.fault) {
    const since = state.answeredAt && new Date(state.answeredAt).toLocaleString();
    const age = since && ` What you see is from ${since}, and your runs may be unwatched.`;
    return h("p.banner.critical", { role: "alert" }, h("b", null, state.fault), age, " Retrying.");
  }
  return state.notReady && h("p.banner.warning", { role: "status" }, `The daemon is not ready: ${state.notReady}.`);
}

function drawTab() {
  const worst = state.fault ? null : state.runs?.[0]?.health;
  const news = state.fault ? "Offline" : worst && worst !== "ok" && `${countWith(worst)} ${worst}`;
  setTab([news, state.openName, "rollwatch"].filter(Boolean).join(" · "), worst ?? "unknown");
}

function setTab(title, level) {
  const shape = `<path fill="${TAB_COLOURS[level]}" fill-rule="evenodd" d="${LEVEL_SHAPES[level]}"/>`;
  const picture = `<svg xmlns="${SVG_NAMESPACE}" viewBox="0 0 12 12">${shape}</svg>`;
  const [icon, href] = [document.querySelector("link[rel=icon]"), `data:image/svg+xml,${encodeURIComponent(picture)}`];
  if (icon.href !== href) icon.href = href;
  if (document.title !== title) document.title = title;
}

/** Once for each run that opens: after that, the rail's scroll is the reader's. */
function revealOpenRun() {
  const entry = document.querySelector(".rail [aria-current]");
  if (entry !== revealedEntry) entry?.scrollIntoView({ block: "nearest" });
  revealedEntry = entry;
}

function navigate(openName) {
  if (state.openName == null) overviewScroll = scrollY;
  Object.assign(state, freshChartState(), { openName, detailed: null });
  draw();
  scrollTo(0, openName == null ? overviewScroll : 0);
  if (isLive) poll();
}

function nameInAddress() {
  return new URLSearchParams(location.hash.slice(1)).get("run");
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input") || !state.runs) return;
  if (event.key === "/") {
    event.preventDefault();
    document.querySelector("input[type=search]")?.focus();
  } else if (event.key === "Escape" && state.openName != null) {
    location.hash = "";
  } else if (event.key === "j" || event.key === "k") {
    const runs = shownRuns();
    const next = runs[runs.findIndex((run) => run.name === state.openName) + (event.key === "j" ? 1 : -1)];
    if (next) location.hash = runLink(next.name);
  }
}

history.scrollRestoration = "manual";
addEventListener("hashchange", () => navigate(nameInAddress()));
addEventListener("keydown", onKey);
if (isLive) document.addEventListener("visibilitychange", () => document.hidden || poll());
// A report of one run has no overview worth stopping at.
if (state.runs?.length === 1 && nameInAddress() == null) location.replace(runLink(state.runs[0].name));
navigate(nameInAddress());
