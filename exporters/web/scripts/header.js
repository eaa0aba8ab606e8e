// What frames every view: the header, its banners, and the tab's title and icon.

import { address, linkTo } from "./address.js";
import { h, SVG_NAMESPACE } from "./dom.js";
import { connection, isLive } from "./feed.js";
import { countWith } from "./filter.js";
import { badge, HEALTH_ORDER, LEVEL_SHAPES } from "./parts.js";
import { dotted, duration, moment, whole } from "./wording.js";

const TAB_COLOURS = { critical: "#e0483e", warning: "#d9930d", unknown: "#8a909b", ok: "#2f9e66" };

/** Trouble that was acknowledged or muted, or that ended long ago, is no longer news. */
function current(overview) {
  const isUnjudged = (card) => card.health === "unknown" && !card.flags.includes("muted");
  return (overview?.cards ?? []).filter(
    (card) => card.group === "attention" || card.health === "ok" || isUnjudged(card),
  );
}

export function headerView(overview) {
  const [cards, { fault }] = [current(overview), connection()];
  const tab = (view, label) =>
    h("a", { href: linkTo({ view }), "aria-current": address.run == null && address.view === view && "page" }, label);
  const tally = (health) =>
    countWith(cards, health) > 0 && badge(health, `${whole(countWith(cards, health))} ${health}`);
  const count = overview?.cards.length;
  return h(
    "header",
    null,
    h(
      "div.bar",
      null,
      h("a.brand", { href: "#" }, "rollwatch"),
      count > 0 &&
        h(
          "nav.views",
          { "aria-label": "Views" },
          tab(null, "Runs"),
          tab("summary", "Summary"),
          count > 1 && tab("compare", "Compare"),
        ),
      h("span.tally", null, address.run != null && !fault && count > 1 && HEALTH_ORDER.map(tally)),
      h("span.connection", null, connectionView(overview)),
    ),
    bannerView(overview),
  );
}

function connectionView(overview) {
  const { fault, isLockedOut, ageSeconds } = connection();
  if (!isLive) return overview && `Saved ${moment(overview.now)}`;
  if (!overview && !fault) return badge("unknown", "Connecting");
  const age = overview && h("span.age", { title: "Since the daemon last answered" }, `${duration(ageSeconds)} ago`);
  return [fault ? badge("critical", isLockedOut ? "Locked" : "Offline") : badge("ok", "Live"), age];
}

function bannerView(overview) {
  const { fault, isLockedOut } = connection();
  if (fault) {
    const age = overview && ` What you see is from ${moment(overview.now)}, and your runs may be unwatched.`;
    return h("p.banner.critical", { role: "alert" }, h("b", null, fault), age, !isLockedOut && " Retrying.");
  }
  const notReady = overview?.not_ready;
  return notReady && h("p.banner.warning", { role: "status" }, `The daemon is not ready: ${notReady}.`);
}

export function drawTab(overview) {
  const [cards, { fault }] = [current(overview), connection()];
  const worst = fault ? null : HEALTH_ORDER.find((health) => countWith(cards, health));
  const news = fault ? "Offline" : worst && worst !== "ok" && `${countWith(cards, worst)} ${worst}`;
  const isPartial = overview?.not_ready || overview?.watching.problems.length > 0;
  setTab(dotted(news, address.run, "rollwatch"), !worst || (worst === "ok" && isPartial) ? "unknown" : worst);
}

export function setTab(title, level) {
  const shape = `<path fill="${TAB_COLOURS[level]}" fill-rule="evenodd" d="${LEVEL_SHAPES[level]}"/>`;
  const picture = `<svg xmlns="${SVG_NAMESPACE}" viewBox="0 0 12 12">${shape}</svg>`;
  const [icon, href] = [document.querySelector("link[rel=icon]"), `data:image/svg+xml,${encodeURIComponent(picture)}`];
  if (icon.href !== href) icon.href = href;
  if (document.title !== title) document.title = title;
}
