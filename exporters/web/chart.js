// One chart. Everything is placed in percent, so it fits any width without being measured.
// The legend is the read-out: it shows the latest values, or those at the step under the pointer on any chart.

const LINE_COLOURS = 8;
const DOTTED_UP_TO = 16; // with so few points, a bare line would suggest more data than there is
const SHORTEST_ZOOM_STEPS = 2;

const offset = (place) => `${place.toFixed(2)}%`;

/** `frame` is what a run's charts share: the step scale `x`, incident `marks`, `restarts` and standing `alerts`. */
function chartView(chart, frame) {
  const lines = chart.lines.map((line, place) => ({ ...line, colour: `colour-${place % LINE_COLOURS}` }));
  const isolated = lines.find((line) => line.name === state.isolated[chart.id]);
  const shown = isolated ? [isolated] : lines;
  const values = shown
    .flatMap((line) => [line.points, ...line.discarded].flatMap((points) => inView(points, frame.x)))
    .map(([, value]) => value);
  const canLog = !chart.shares && allowsLog(values);
  const isLog = canLog && (state.logScale[chart.id] ?? Boolean(chart.spikes && isSpiky(values)));
  const y = (chart.shares ? shareScale : isLog ? logScale : linearScale)(values);
  const alerts = frame.alerts.filter((alert) => chart.rules?.includes(alert.rule));
  const worst = alerts.find((alert) => alert.severity === "critical") ?? alerts[0];
  const switchScale = () => update({ logScale: { ...state.logScale, [chart.id]: !isLog } });

  return h(
    "figure.chart",
    { key: chart.id, class: chart.shares && "shares" },
    h(
      "figcaption",
      null,
      h("h3", null, chart.title),
      worst && h("span", { title: worst.message }, levelIcon(worst.severity)),
      chart.unit && h("span.unit", null, chart.unit),
      h("span.at-step", null, state.hoverStep != null && `step ${whole(state.hoverStep)}`),
      canLog && toggle(isLog, switchScale, "log"),
    ),
    h(
      "div.plot",
      pointerHandlers(frame.x),
      h(
        "svg",
        { role: "img", "aria-label": `${chart.title} by step` },
        axes(frame.x, y),
        frame.marks.map((mark) => markView(mark, frame.x)),
        frame.restarts.map((step) => rule("restart", step, frame.x)),
        curves(shown, frame.x, y),
        cursor(shown, frame.x, y),
      ),
    ),
    h("div.legend", null, lines.map((line) => legendEntry(chart, line, isolated, frame))),
  );
}

/** With one neighbour on each side, so that a zoomed line runs to the edges. */
function inView(points, x) {
  const stepAt = (place) => (points[place] ?? points[Math.min(Math.max(place, 0), points.length - 1)])[0];
  return points.filter((_, place) => stepAt(place + 1) >= x.low && stepAt(place - 1) <= x.high);
}

function axes(x, y) {
  const level = (tick) => offset(100 - y.at(tick));
  return h(
    "g.axes",
    null,
    y.ticks.map((tick) => [
      h("line", { x2: "100%", y1: level(tick), y2: level(tick) }),
      h("text.value", { x: -7, y: level(tick), dy: "0.33em" }, y.label(tick)),
    ]),
    x.ticks.map((tick) => h("text.step", { x: offset(x.at(tick)), y: "100%", dy: 16 }, x.label(tick))),
  );
}

function rule(kind, step, x) {
  const at = offset(x.at(step));
  return step >= x.low && step <= x.high && h(`line.${kind}`, { x1: at, x2: at, y2: "100%" });
}

function band(kind, from, to, x) {
  const [left, right] = [Math.max(x.at(from), 0), Math.min(x.at(to), 100)];
  return right > left && h(`rect.${kind}`, { x: offset(left), width: offset(right - left), height: "100%" });
}

function markView({ incident, from, to, standing }, x) {
  if (to < x.low || from > x.high) return null;
  return h(
    "g.mark",
    { key: incident.number, class: `${incident.severity} ${standing ? "standing" : "past"}` },
    h("title", null, `Incident ${incident.number}: ${incident.headline}`),
    band("span", from, to, x),
    rule("onset", from, x),
    h("text", { x: offset(Math.max(x.at(from), 0)), y: -4 }, `#${incident.number}`),
  );
}

function curves(lines, x, y) {
  const spot = ([step, value]) => `${x.at(step).toFixed(2)} ${(100 - y.at(value)).toFixed(2)}`;
  // The closing h0 gives a lone point a round cap to be seen by.
  const path = (stretches) => stretches.map((points) => `M${points.map(spot).join("L")}h0`).join("");
  const visible = (stretches) => stretches.map((points) => inView(points, x)).filter((points) => points.length);
  const curve = (line) => {
    const stretches = visible(line.stretches);
    const points = stretches.flat();
    return h(
      "g",
      { key: line.name, class: line.colour },
      line.discarded.length > 0 && h("path.discarded", { d: path(visible(line.discarded)) }),
      state.smooth && h("path.raw", { d: path(stretches) }),
      h("path.line", { d: path(state.smooth ? visible(line.stretches.map(smoothed)) : stretches) }),
      points.length <= DOTTED_UP_TO && h("path.dots", { d: path(points.map((point) => [point])) }),
    );
  };
  // The first line matters most, so it is drawn last.
  return h(
    "svg.curves",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", class: state.zoom && "clipped" },
    lines.map(curve).reverse(),
  );
}

function cursor(lines, x, y) {
  const { hoverStep, dragFrom } = state;
  if (hoverStep == null) return null;
  const dot = (line) => {
    const point = pointAt(line.stretches, hoverStep);
    if (!point || point[0] < x.low || point[0] > x.high) return null;
    return h("circle", { class: line.colour, cx: offset(x.at(point[0])), cy: offset(100 - y.at(point[1])), r: 3.5 });
  };
  return h(
    "g.cursor",
    null,
    dragFrom != null && band("drag", ...extent([dragFrom, hoverStep]), x),
    rule("hair", hoverStep, x),
    lines.map(dot),
  );
}

function legendEntry(chart, line, isolated, frame) {
  const isHovered = state.hoverStep != null;
  const point = isHovered ? pointAt(line.stretches, state.hoverStep) : line.points.at(-1);
  // The last value of a series that has stopped must not pass for the current one.
  const hasStopped = !isHovered && frame.latestStep > point[0] && !pointAt(line.stretches, frame.latestStep);
  const isAlone = line.name === isolated?.name;
  const hasOthers = chart.lines.length > 1;
  const isolate = () => update({ isolated: { ...state.isolated, [chart.id]: isAlone ? null : line.name } });
  return h(
    hasOthers ? "button.entry" : "span.entry",
    {
      key: line.name,
      class: `${line.colour} ${isolated && !isAlone ? "muted" : ""}`,
      title: hasOthers ? `${line.name}: click to show it alone` : line.name,
      ...(hasOthers && { type: "button", "aria-pressed": String(isAlone), onclick: isolate }),
    },
    h("span.name", null, line.label),
    h("b", null, (chart.shares ? percent : figure)(point?.[1])),
    hasStopped && h("span.stopped", null, `last at step ${whole(point[0])}`),
  );
}

/** A mouse drags to zoom. A finger only reads, and its read-out stays after it lifts. */
function pointerHandlers(x) {
  const stepUnder = (event) => {
    const box = event.currentTarget.firstChild.getBoundingClientRect();
    return x.stepAt((event.clientX - box.left) / box.width);
  };
  return {
    onpointermove: (event) => update({ hoverStep: stepUnder(event) }),
    onpointerleave: (event) => void (event.pointerType === "touch" || update({ hoverStep: null })),
    onpointercancel: () => update({ hoverStep: null, dragFrom: null }),
    ondblclick: () => update({ zoom: null }),
    onpointerdown(event) {
      const drags = event.pointerType !== "touch" && event.button === 0;
      if (drags) event.currentTarget.setPointerCapture(event.pointerId);
      update({ hoverStep: stepUnder(event), dragFrom: drags ? stepUnder(event) : null });
    },
    onpointerup(event) {
      if (state.dragFrom == null) return;
      const [from, to] = extent([state.dragFrom, stepUnder(event)]);
      const isDrag = to - from >= Math.max(SHORTEST_ZOOM_STEPS, (x.high - x.low) / 100);
      update({ dragFrom: null, zoom: isDrag ? [from, to] : state.zoom });
    },
  };
}
