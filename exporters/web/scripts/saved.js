// The source of a saved report: documents inside the page, each parsed when it is first needed.

import { GROUPS_A_PAGE, MOST_PICKED } from "./address.js";

const elements = new Map(
  [...document.querySelectorAll("script[data-name]")].map((node) => [decodeURIComponent(node.dataset.name), node]),
);
const parsed = new Map();

function read(name) {
  if (!parsed.has(name)) parsed.set(name, elements.has(name) ? JSON.parse(elements.get(name).textContent) : null);
  return parsed.get(name);
}

/** These words in order, in any case and with any punctuation between them, as in `pattern_of` of browse.py. */
function patternOf(search) {
  const apart = search.replace(/[\u3040-\u30ff\u3400-\u9fff]/g, " $& "); // each such character is a word
  const isPlain = /^[\p{L}\p{N} :.'_]*$/u.test(search);
  const words = (isPlain && apart.match(/[\p{L}\p{N}_]+(?:[.'][\p{L}\p{N}_]+)*:?/gu)) || search.match(/\S+/g) || [];
  const escaped = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return new RegExp(escaped.join("[^\\p{L}\\p{N}_]{0,8}?"), "iu");
}

export const report = read("report");

export const savedSource = {
  overview: async () => read("overview"),
  run: async (name) => read(`run/${name}`),
  sweep: async () => read("sweep"),

  /** As the daemon answers, but from the groups that this report has room for. */
  async samples(name, { first = 0, last = Infinity, search, validation, order, skip, attempt }) {
    const { groups, matching_groups: kept } = read(`samples/${name}`);
    const pattern = patternOf(search);
    const isWithin = ({ step }) => (step == null ? !first && last === Infinity : first <= step && step <= last);
    const found = groups.filter(
      (group) =>
        group.is_validation === validation &&
        isWithin(group) &&
        (attempt ?? group.attempt) === group.attempt &&
        [group.prompt, ...group.answers.map(({ text }) => text)].some((text) => pattern.test(text ?? "")),
    );
    const sign = { best: 1, worst: -1 }[order];
    const furthest = (group) =>
      Math.max(-1e300, ...group.answers.flatMap((one) => (one.reward == null ? [] : sign * one.reward)));
    if (sign) found.sort((one, other) => furthest(other) - furthest(one));
    if (order === "last") found.reverse();
    const listed = found.slice(skip, skip + GROUPS_A_PAGE);
    return { groups: listed, matching_groups: found.length, share: groups.length / kept };
  },

  /** `runs` is null where the report is too large to hold every pair. Its seeds are judged only as a whole. */
  async compare(names) {
    const [all, seeds] = [read(`compare/${names[0]}`), read("seeds")];
    const isWhole = names.length >= Math.min(report.names.length, MOST_PICKED);
    const runs = all && names.map((name) => all.find((difference) => difference.name === name));
    return { runs, seeds: isWhole ? seeds : null, hasSeedsElsewhere: !isWhole && seeds != null };
  },

  async series(name, key, asLogged) {
    const { lists, series } = read(`series/${name}`);
    const named = series.filter((one) => one.name === key);
    const found = named.find((one) => one.is_signal !== asLogged) ?? named[0];
    return {
      curves: found.curves.map(([attempt, steps, values]) => ({ attempt, steps: lists[steps], values: lists[values] })),
      isThinned: found.is_thinned,
    };
  },
};
