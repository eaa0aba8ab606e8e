// Small pieces that several views share.

// Each level has its own shape, so that none is told apart by colour alone.
const LEVEL_SHAPES = {
  critical: "M6 0l6 6-6 6-6-6z",
  warning: "M6 .8l5.8 10H.2z",
  unknown: "M6 1.5a4.5 4.5 0 100 9 4.5 4.5 0 000-9zm0 1.7a2.8 2.8 0 110 5.6 2.8 2.8 0 010-5.6z",
  ok: "M6 2a4 4 0 100 8 4 4 0 000-8z",
};
const LEVEL_WORDS = { critical: "Critical", warning: "Warning", unknown: "Unknown", ok: "OK" };

function levelIcon(level) {
  return h(
    "svg.icon",
    { class: level, viewBox: "0 0 12 12", role: "img", "aria-label": LEVEL_WORDS[level] },
    h("path", { d: LEVEL_SHAPES[level] }),
  );
}

function badge(level, word = LEVEL_WORDS[level]) {
  return h("span.badge", { class: level }, h("span", { "aria-hidden": "true" }, levelIcon(level)), word);
}

function toggle(isOn, onclick, ...label) {
  return h("button.toggle", { type: "button", "aria-pressed": String(isOn), onclick }, label);
}

function runLink(name) {
  return `#${new URLSearchParams({ run: name })}`;
}

function section(name, title, aside, ...content) {
  return h(`section.${name}`, null, h("div.section-head", null, h("h2", null, title), aside), content);
}

function finding(term, ...description) {
  return [h("dt", null, term), h("dd", null, description)];
}

function checkpointView({ path, step }) {
  return h("code.path", null, path ?? `step ${step}`);
}

function stepText(run) {
  if (run.step == null) return null;
  return `${run.step_estimated ? "~" : ""}${whole(run.step)}${run.total_steps ? ` / ${whole(run.total_steps)}` : ""}`;
}

function timeLeft(run) {
  return stateWord(run) === "running" && run.eta_seconds ? `${duration(run.eta_seconds)} left` : null;
}

/** Model output, with what would be invisible spelled out. */
function completion(text) {
  if (!text.trim()) return h("pre.completion.blank", null, text ? "only whitespace" : "empty");
  const controls = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
  const escaped = (control) => `\\u${control.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return h("pre.completion", null, text.replace(controls, escaped));
}
