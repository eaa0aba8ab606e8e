// Asking the daemon for a change. That needs its secret, which comes in a link or as a password, or is asked for.

import { h } from "./dom.js";
import { useOverview } from "./feed.js";
import { faultText } from "./live.js";
import { refreshAll } from "./resources.js";
import { forgetSecret, keepSecret } from "./secret.js";
import { state, update } from "./state.js";

let opener = null; // the button that gets the focus back

export const isOpen = (name) => state.form?.name === name;

/** Opens the form of this name. `seen` is what the reader has before them, which may change while they type. */
export function formButton(name, label, seen) {
  const onclick = (event) => (isOpen(name) ? closeForm() : open(name, seen, event));
  return h("button.toggle", { key: name, type: "button", "aria-expanded": String(isOpen(name)), onclick }, label);
}

/** Makes a change at once, or has its `formView` ask for the secret first. */
export function changeButton(name, label, send) {
  const onclick = (event) => (useOverview().link_command ? open(name, null, event) : submit(name, send));
  return h("button.toggle", { key: name, type: "button", onclick }, label);
}

function open(name, seen, event) {
  opener = event.currentTarget;
  update({ form: { name, seen }, notice: null });
}

export function closeForm() {
  opener?.focus();
  update({ form: null });
}

/**
 * The form of this name while it is open, and what came of it. `describe` gets what was seen, and gives the `verbs` of
 * its buttons, any `fields`, and `send`, which gets the form's data and may give a notice of `text` and `code`.
 */
export function formView(name, describe) {
  const notice = state.notice?.name === name && state.notice;
  return [
    isOpen(name) && openFormView(name, describe(state.form.seen)),
    notice && h("div.notice", { key: name, role: "status" }, notice.text, notice.code && h("pre", null, notice.code)),
  ];
}

function openFormView(name, { verbs, fields, send }) {
  const command = useOverview().link_command;
  const onsubmit = (event) => {
    event.preventDefault();
    const given = new FormData(event.target, event.submitter);
    if (given.has("secret")) keepSecret(given.get("secret").trim());
    submit(name, () => send(given));
  };
  const button = (verb, place) => h("button.toggle", { name: "verb", value: verb, class: !place && "primary" }, verb);
  return h(
    "form.action",
    { key: name, onsubmit, onshow: (form) => form.elements[0].focus() },
    command && secretField(command),
    fields,
    verbs.map(button),
  );
}

async function submit(name, send) {
  try {
    const notice = await send();
    if (isOpen(name)) closeForm();
    update({ notice: notice?.text ? { ...notice, name } : null });
  } catch (error) {
    const isWrongSecret = [401, 403].includes(error.status);
    if (isWrongSecret) forgetSecret();
    update({ notice: { name, text: isWrongSecret ? "The daemon does not accept that secret." : faultText(error) } });
  }
  refreshAll();
}

function secretField(command) {
  const props = { type: "password", name: "secret", autocomplete: "off", required: true, placeholder: "Secret" };
  return h(
    "label.secret",
    null,
    h("input", { ...props, "aria-label": "Secret" }),
    h("span.soft", null, "The daemon's token, or what follows key= in the link from ", h("code.path", null, command)),
  );
}
