// The daemon's secret, which this tab keeps until it closes.

import { amend } from "./address.js";

const ITEM = `rollwatch secret ${location.pathname}`;

/** Null also where the browser lets no site store anything. */
export function keptSecret() {
  try {
    return sessionStorage.getItem(ITEM);
  } catch {
    return null;
  }
}

export const keepSecret = (secret) => sessionStorage.setItem(ITEM, secret);
export const forgetSecret = () => sessionStorage.removeItem(ITEM);

/** The secret leaves the address at once, so that a link copied from there does not give it away. */
export function takeSecretFromAddress() {
  const secret = new URLSearchParams(location.hash.slice(1)).get("key");
  if (secret == null) return;
  keepSecret(secret);
  amend({});
}
