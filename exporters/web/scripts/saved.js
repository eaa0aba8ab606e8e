// The source of a saved report: documents inside the page, each parsed when it is first needed.

const elements = new Map(
  [...document.querySelectorAll("script[data-name]")].map((node) => [decodeURIComponent(node.dataset.name), node]),
);
const parsed = new Map();

function read(name) {
  if (!parsed.has(name)) parsed.set(name, elements.has(name) ? JSON.parse(elements.get(name).textContent) : null);
  return parsed.get(name);
}

export const report = read("report");

export const savedSource = {
  overview: async () => read("overview"),
  run: async (name) => read(`run/${name}`),
  sweep: async () => read("sweep"),

  /** Null where the report is too large to hold every pair. */
  async compare(names) {
    const all = read(`compare/${names[0]}`);
    return all && names.map((name) => all.find((difference) => difference.name === name));
  },

  async series(name, key) {
    const { lists, series, thinned } = read(`series/${name}`);
    const curves = Object.hasOwn(series, key) ? series[key] : [];
    return {
      curves: curves.map(([attempt, steps, values]) => ({ attempt, steps: lists[steps], values: lists[values] })),
      isThinned: thinned.includes(key),
    };
  },
};
