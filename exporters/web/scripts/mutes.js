// Muting and unmuting a run, a selection or a glob, and the list of the mutes in force.

import { h } from "./dom.js";
import { now } from "./feed.js";
import { changeButton, formButton, formView } from "./forms.js";
import { isGlob, literally, matcher } from "./globs.js";
import { post } from "./live.js";
import { section } from "./parts.js";
import { state, update } from "./state.js";
import { counted, duration, spaced } from "./wording.js";

const MUTE_HOURS = [1, 2, 8, 24];

/** The buttons and the forms for the runs of these cards. */
export function muteControls(cards) {
  const globs = cards.map((card) => literally(card.name));
  const [mute, unmute] = [(given) => setMutes(globs, given), () => lift(globs)];
  return {
    buttons: [
      formButton("mute", "Mute"),
      cards.some((card) => card.flags.includes("muted")) && changeButton("unmute", "Unmute", unmute),
    ],
    forms: [
      formView("mute", () => ({ verbs: ["Mute"], fields: muteFields(cards), send: mute })),
      formView("unmute", () => ({ verbs: ["Unmute"], send: unmute })),
    ],
  };
}

/** It starts from the glob in the filter, if there is one. */
export function globButton(filter) {
  return formButton("glob", "Mute a glob", filter.split(/\s+/).find(isGlob) ?? "");
}

export function globFormView(cards) {
  return formView("glob", (seen) => {
    const glob = state.form.typed ?? seen;
    const matches = matcher(glob);
    const matching = cards.filter((card) => matches(card.name));
    const box = h("input", {
      name: "runs",
      required: true,
      maxlength: 1000,
      placeholder: "sweep-*",
      "aria-label": "Runs to mute",
      value: seen,
      oninput: (event) => update({ form: { ...state.form, typed: event.target.value } }),
    });
    const count = h("span.soft.matches", null, `${counted(matching.length, "run")} now`);
    const send = (given) => (given.get("verb") === "Mute" ? setMutes : lift)([given.get("runs")], given);
    return { verbs: ["Mute", "Unmute"], fields: [box, count, muteFields(matching)], send };
  });
}

function muteFields(cards) {
  const choice = (name, label, options) =>
    h(
      "select",
      { key: name, name, "aria-label": label },
      options.map(([value, text]) => h("option", { key: value, value }, text)),
    );
  const rules = [...new Set(cards.flatMap((card) => card.rules))].sort();
  return [
    choice("rule", "Rule", [["", "every rule"], ...rules.map((rule) => [rule, rule])]),
    choice(
      "hours",
      "How long",
      MUTE_HOURS.map((hours) => [hours, `for ${counted(hours, "hour")}`]),
    ),
    h("span.soft.wide", null, "Holds back notifications and jobs. What is still open at the end is sent then."),
  ];
}

async function setMutes(globs, given) {
  const [seconds, rule] = [3600 * given.get("hours"), given.get("rule") || null];
  for (const runs of globs) await post("mute", { runs, seconds, rule });
}

async function lift(globs, given) {
  const answers = [];
  for (const runs of globs) answers.push(await post("mute", { runs, seconds: 0, rule: given?.get("rule") || null }));
  if (answers.some((answer) => answer.still_muted.length)) return { text: "A mute of every rule is still in force." };
  return answers.some((answer) => answer.lifted) ? null : { text: "No such mute is in force." };
}

export function muteText({ rule, until }) {
  return `${rule ? spaced(rule) : "Every rule"} is muted for another ${duration(until - now())}. `;
}

export function mutesView(mutes) {
  const muteView = (mute) => {
    const { runs, rule, spared } = mute;
    const name = `lift ${JSON.stringify([runs, rule])}`;
    const send = () => lift([runs], new Map([["rule", rule]]));
    return h(
      "li",
      { key: name },
      h("span", null, h("code", null, runs), spared.length > 0 && [", but not ", h("code", null, spared.join(", "))]),
      h("span.soft", null, muteText(mute)),
      changeButton(name, "Unmute", send),
      formView(name, () => ({ verbs: ["Unmute"], send })),
    );
  };
  return mutes.length > 0 && section("mute-list", "Mutes", null, h("ol.panel", null, mutes.map(muteView)));
}
