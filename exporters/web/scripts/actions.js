// Acknowledging and muting. A change needs the daemon's secret, which comes in a link or is asked for.

import { h } from "./dom.js";
import { now } from "./feed.js";
import { faultText, post } from "./live.js";
import { toggle } from "./parts.js";
import { refreshAll } from "./resources.js";
import { forgetSecret, keepSecret, keptSecret } from "./secret.js";
import { state, update } from "./state.js";
import { counted, duration, spaced } from "./wording.js";

const MUTE_HOURS = [1, 2, 8, 24];

export function actionButtons({ run, episodes }) {
  const opens = (form) => () => update({ form: state.form === form ? null : form, notice: null });
  const isUnacknowledged = (incident) => episodes[incident.number].is_standing && !incident.acknowledged_at;
  return h(
    "div.actions",
    null,
    run.incidents.some(isUnacknowledged) && toggle(state.form === "ack", opens("ack"), "Acknowledge"),
    toggle(state.form === "mute", opens("mute"), "Mute"),
    run.mutes?.length > 0 && toggle(state.form === "unmute", opens("unmute"), "Unmute"),
  );
}

export function actionsView({ run }) {
  const muteText = ({ rule, until }) =>
    `${rule ? spaced(rule) : "Every rule"} is muted for another ${duration(until - now())}. `;
  return [
    run.mutes?.length > 0 && h("p.mutes.soft", null, run.mutes.map(muteText)),
    state.form && formView(FORMS[state.form](run)),
    state.notice &&
      h(
        "div.notice.panel",
        { role: "status" },
        state.notice.text,
        state.notice.code && h("pre", null, state.notice.code),
      ),
  ];
}

/** A run's name is taken as a glob. */
const literally = (name) => name.replace(/[*?[]/g, "[$&]");

const FORMS = {
  ack: (run) => ({
    verb: "Acknowledge",
    fields: [
      h("input.wide", { name: "note", maxlength: 1000, placeholder: "Note (optional)", "aria-label": "Note" }),
      h("label", null, h("input", { type: "checkbox", name: "false_alarm" }), "False alarm"),
    ],
    async send(given, secret) {
      const body = { run: run.name, note: given.get("note") || null, false_alarm: given.has("false_alarm") };
      const { acknowledged, override } = await post("api/ack", body, secret);
      const advice = override ? " This in the config would have kept it quiet:" : "";
      return { text: `Acknowledged ${counted(acknowledged, "incident")}.${advice}`, code: override };
    },
  }),
  mute: (run) => ({
    verb: "Mute",
    fields: [
      choice("rule", "Rule", [
        ["", "every rule"],
        ...[...new Set(run.alerts.map(({ rule }) => rule))].map((rule) => [rule, rule]),
      ]),
      choice(
        "hours",
        "How long",
        MUTE_HOURS.map((hours) => [hours, `for ${counted(hours, "hour")}`]),
      ),
      h("span.soft.wide", null, "Holds back notifications and jobs. What is still open at the end is sent then."),
    ],
    async send(given, secret) {
      const body = { runs: literally(run.name), seconds: 3600 * given.get("hours"), rule: given.get("rule") || null };
      await post("api/mute", body, secret);
    },
  }),
  unmute: (run) => ({
    verb: "Unmute",
    fields: h(
      "span.soft.wide",
      null,
      "What is still open is sent now. A mute of several runs is lifted with its own glob, by rollwatch mute.",
    ),
    async send(_, secret) {
      for (const { rule } of run.mutes) await post("api/mute", { runs: literally(run.name), seconds: 0, rule }, secret);
    },
  }),
};

function choice(name, label, options) {
  return h(
    "select",
    { name, "aria-label": label },
    options.map(([value, text]) => h("option", { value }, text)),
  );
}

function formView({ verb, fields, send }) {
  const kept = keptSecret();
  const onsubmit = async (event) => {
    event.preventDefault();
    const given = new FormData(event.target);
    const secret = kept ?? given.get("secret").trim();
    try {
      const notice = await send(given, secret);
      keepSecret(secret);
      update({ form: null, notice });
      refreshAll();
    } catch (error) {
      const isWrongSecret = [401, 403].includes(error.status);
      if (isWrongSecret) forgetSecret();
      update({ notice: { text: isWrongSecret ? "The daemon does not accept that secret." : faultText(error) } });
    }
  };
  const secretField = h(
    "label.secret",
    null,
    h("input", {
      type: "password",
      name: "secret",
      autocomplete: "off",
      required: true,
      placeholder: "Secret",
      "aria-label": "Secret",
    }),
    h(
      "span.soft",
      null,
      "The daemon's token, or what follows key= in the link from ",
      h("code", null, "rollwatch status --link"),
    ),
  );
  return h(
    "form.action.panel",
    { key: verb, onsubmit },
    kept == null && secretField,
    fields,
    h("button.toggle.primary", null, verb),
  );
}
