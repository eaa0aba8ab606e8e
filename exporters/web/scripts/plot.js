// `<step-plot>` has uPlot draw a picture: its axes, lines and bands. Marks and the cursor lie over it, as SVG.

const FONT = '11px Inter, system-ui, -apple-system, "Segoe UI", sans-serif';
const CHAR_PIXELS = 6.6;
const MARGINS = { top: 18, right: 16, bottom: 23 }; // as in charts.css
const FAINT = 0.3;
const WHOLE_INTERVALS = Array.from({ length: 13 }, (_, power) => [1, 2, 5].map((size) => size * 10 ** power)).flat();

const theme = getComputedStyle(document.documentElement);
const paints = new Map();

/** A canvas knows no CSS, and to ask for a style while the page is changing would be slow. */
function paint(name) {
  return () => paints.get(name) ?? paints.set(name, theme.getPropertyValue(`--${name}`)).get(name);
}

// Printing changes the colours too.
matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", () => {
  paints.clear();
  for (const element of document.querySelectorAll("step-plot")) element.plot?.redraw(false);
});

const sizes = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) target.resize(contentRect);
});

class StepPlot extends HTMLElement {
  plot = null;
  #picture = null;
  #size = null;
  #layout = null;

  connectedCallback() {
    sizes.observe(this);
  }

  disconnectedCallback() {
    sizes.unobserve(this);
    this.plot?.destroy();
    this.plot = this.#size = null;
  }

  set picture(picture) {
    this.#picture = picture;
    this.#draw();
  }

  resize({ width, height }) {
    this.#size = { width, height };
    if (this.plot) this.plot.setSize(this.#size);
    else this.#draw();
  }

  #draw() {
    if (!this.#size) return;
    const layers = layersOf(this.#picture);
    const data = [null, ...layers.map(({ steps, heights }) => [steps, heights])];
    const layout = String(layers.map(({ role, colour }) => [role, colour]));
    if (this.plot && layout === this.#layout) {
      this.plot.setData(data);
      this.plot.redraw(false, true);
      return;
    }
    this.plot?.destroy();
    this.plot = layers.length ? new uPlot(this.#options(layers), data, this) : null;
    this.#layout = layout;
  }

  #options(layers) {
    const axis = { font: FONT, stroke: paint("soft"), ticks: { show: false }, gap: 6 };
    const labels = (scale) => (_, ticks) => ticks.map(this.#picture[scale].label);
    const stepAxis = {
      ...axis,
      size: MARGINS.bottom,
      grid: { show: false },
      incrs: WHOLE_INTERVALS,
      space: () => 26 + CHAR_PIXELS * String(this.#picture.x.high).length,
      values: labels("x"),
    };
    const valueAxis = {
      ...axis,
      size: (_, texts) => 14 + CHAR_PIXELS * Math.max(4, ...(texts ?? []).map((text) => text.length)),
      grid: { stroke: paint("grid"), width: 1 },
      incrs: () => this.#picture.y.intervals,
      space: 22,
      values: labels("y"),
    };
    const range = (scale) => () => [this.#picture[scale].low, this.#picture[scale].high];
    const seriesOf = ({ role, colour }, place) => ({
      facets: [{ scale: "x" }, { scale: "y" }],
      stroke: paint(colour),
      width: role === "line" ? 1.5 : 1,
      alpha: role === "line" ? 1 : FAINT,
      pxAlign: false,
      points: { show: false, size: 4.5, fill: paint(colour), filter: () => layersOf(this.#picture)[place].dots },
    });
    const bandOf = ({ role, colour }, place) =>
      role === "low" ? { series: [place, place + 1], fill: paint(colour) } : [];
    const alignOverlay = ({ over }) => this.parentNode?.style.setProperty("--axis-width", over.style.left);
    return {
      ...this.#size,
      mode: 2, // each series has steps of its own
      padding: [MARGINS.top, MARGINS.right, 0, 0],
      legend: { show: false },
      cursor: { show: false }, // it follows neither a finger nor the keyboard
      select: { show: false },
      scales: { x: { time: false, range: range("x") }, y: { range: range("y") } },
      axes: [stepAxis, valueAxis],
      series: [{}, ...layers.map(seriesOf)],
      bands: layers.flatMap(bandOf),
      hooks: { setSize: [alignOverlay] },
    };
  }
}

/** uPlot's series. Bands lie behind all lines, and the first line matters most, so it is drawn last. */
function layersOf({ strokes }) {
  const layer = ({ colour, steps }, role, heights, dots) => (heights ? { role, colour, steps, heights, dots } : []);
  const inOrder = strokes.toReversed();
  return [
    ...inOrder.flatMap((one) => [layer(one, "high", one.highs), layer(one, "low", one.lows)].flat()),
    ...inOrder.map((one) => layer(one, "line", one.means, one.dots)),
  ];
}

customElements.define("step-plot", StepPlot);
