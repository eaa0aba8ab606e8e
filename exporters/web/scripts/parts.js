// Small pieces that several views share.

import { h } from "./dom.js";
import { faultText } from "./live.js";

export const HEALTH_ORDER = ["critical", "warning", "unknown", "ok"];

// Each level has its own shape, so that none is told apart by colour alone.
export const LEVEL_SHAPES = {
  critical: "M6 0l6 6-6 6-6-6z",
  warning: "M6 .8l5.8 10H.2z",
  unknown: "M6 1.5a4.5 4.5 0 100 9 4.5 4.5 0 000-9zm0 1.7a2.8 2.8 0 110 5.6 2.8 2.8 0 010-5.6z",
  ok: "M6 2a4 4 0 100 8 4 4 0 000-8z",
};
export const LEVEL_WORDS = { critical: "Critical", warning: "Warning", unknown: "Unknown", ok: "OK" };

const ACTION_WORDS = { look: "Take a look", stop: "Stop the run", restart: "Restart the run" };

export function levelIcon(level) {
  return h(
    "svg.icon",
    { class: level, viewBox: "0 0 12 12", role: "img", "aria-label": LEVEL_WORDS[level] },
    h("path", { d: LEVEL_SHAPES[level] }),
  );
}

export function badge(level, word = LEVEL_WORDS[level]) {
  return h("span.badge", { class: level }, h("span", { "aria-hidden": "true" }, levelIcon(level)), word);
}

/** What to do about an incident, in a word or three. */
export function actionView(action, level) {
  return action && h("span.to-do", { class: `${action} ${level}` }, ACTION_WORDS[action]);
}

export function toggle(isOn, onclick, ...label) {
  return h("button.toggle", { type: "button", "aria-pressed": String(isOn), onclick }, label);
}

export function section(name, title, aside, ...content) {
  return h(`section.${name}`, null, h("div.section-head", null, h("h2", null, title), aside), content);
}

export function finding(term, ...description) {
  return [h("dt", null, term), h("dd", null, description)];
}

export function checkpointView({ path, step }) {
  return h("code.path", null, path ?? `step ${step}`);
}

export function fold(name, summary, ...content) {
  return h(`details.fold.${name}`, null, h("summary", null, summary), content);
}

export function tableView(headings, rows) {
  const table = h("table", null, h("thead", null, h("tr", null, headings)), h("tbody", null, rows));
  return h("div.panel.scrolls", { tabindex: 0 }, table);
}

/** What stands in for a resource that has not come. */
export function waitingView({ error }) {
  return h("p.absent", null, error ? faultText(error) : "Loading…");
}

/** Says that what is shown of these resources is old, if the latest request for one has failed. */
export function outdatedView(...resources) {
  const error = resources.find((one) => one.value && one.error)?.error;
  return error && h("p.outdated", { role: "status" }, badge("warning", "Out of date"), " ", faultText(error));
}

/** Text from a log or a job. It opens at its end, where the news is. */
export function logText(text) {
  return h("div.log-text", { tabindex: 0 }, h("pre", null, visible(text)));
}

/** Model output. */
export function completion(text) {
  if (!text.trim()) return h("pre.completion.blank", null, text ? "only whitespace" : "empty");
  return h("pre.completion", null, visible(text));
}

/** Spells out control characters, and those that reorder text. */
function visible(text) {
  const escaped = (control) => `\\u${control.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(/(?![\t\n])[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, escaped);
}
