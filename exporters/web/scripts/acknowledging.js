// What people say of one incident: that they know of it, a note, and whether it was a false alarm.

import { h } from "./dom.js";
import { changeButton, formButton, formView, isOpen } from "./forms.js";
import { post } from "./live.js";

export function acknowledgingView(run, incident, isStanding) {
  const { number, acknowledged_at: isAcknowledged } = incident;
  const [name, undoName] = [`ack ${number}`, `undo ${number}`];
  const undo = () => post("ack", { run: run.name, incident: number, undo: true });
  return h(
    "div.acknowledging",
    null,
    h(
      "div.actions",
      null,
      formButton(name, isAcknowledged ? "Change" : isStanding ? "Acknowledge" : "Add a note", { ...incident }),
      isAcknowledged && changeButton(undoName, "Undo", undo),
    ),
    formView(name, (seen) => formOf(run, seen, incident)),
    formView(undoName, () => ({ verbs: ["Undo"], send: undo })),
  );
}

export const isBeingAcknowledged = ({ number }) => isOpen(`ack ${number}`);

/** It is about the incident as the reader saw it, so the daemon refuses it if that has got worse meanwhile. */
function formOf(run, seen, latest) {
  const note = { name: "note", maxlength: 1000, placeholder: "Note (optional)", "aria-label": "Note" };
  const box = h("input", { type: "checkbox", name: "false_alarm", checked: seen.is_false_alarm });
  return {
    verbs: [seen.acknowledged_at ? "Save" : "Acknowledge"],
    fields: [h("input.wide", { ...note, value: seen.note ?? "" }), h("label", null, box, "False alarm")],
    async send(given) {
      const said = { note: given.get("note"), false_alarm: given.has("false_alarm") };
      const about = { run: run.name, incident: seen.number, revision: seen.revision };
      const { override } = await post("ack", { ...about, ...said }).catch((error) => {
        if (error.status === 400) seen.revision = latest.revision; // the reader is told, and may then send it again
        throw error;
      });
      return override && { text: "This in the config would have kept it quiet:", code: override };
    },
  };
}
