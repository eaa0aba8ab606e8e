// The daemon's secret, which this tab keeps until it closes.

import { amend } from "./address.js";

const ITEM = `rollwatch secret ${location.pathname}`;
let unstored = null; // where the browser lets no site store anything, the secret lasts until a reload

export function keptSecret() {
  try {
    return sessionStorage.getItem(ITEM);
  } catch {
    return unstored;
  }
}

export function keepSecret(secret) {
  try {
    if (secret == null) sessionStorage.removeItem(ITEM);
    else sessionStorage.setItem(ITEM, secret);
  } catch {
    unstored = secret;
  }
}

export const forgetSecret = () => keepSecret(null);

/** The secret leaves the address at once, so that a link copied from there does not give it away. */
export function takeSecretFromAddress() {
  const secret = new URLSearchParams(location.hash.slice(1)).get("key");
  if (secret == null) return;
  keepSecret(secret);
  amend({});
}
