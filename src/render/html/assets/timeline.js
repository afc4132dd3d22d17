// The timeline: uPlot draws the series, and this moves and zooms by pointer and by keyboard.

const SERIES = ["reserved", "peak", "floor"];
// A projection is in the first view if it is at most this many times as long as the job.
const NEAR_PROJECTION = 3;
// A drag of fewer pixels than this is a click.
const LEAST_DRAG = 8;
// The axis makes room for a refused request, up to this many times the card.
const TALLEST_REQUEST = 1.5;

function timeline(panel, data) {
  const box = panel.querySelector(".plot");
  const button = (name) => panel.querySelector(`[data-do=${name}]`);
  const views = panel.querySelectorAll("[data-view]");
  const colour = (name) => getComputedStyle(panel).getPropertyValue(`--${name}`).trim();
  const rowOf = new Map(data.step.map((step, row) => [step, row]));
  // Marks can lie between rows and beyond them, and the cursor stops at both.
  const stops = [...new Set([...data.step, ...data.marks.map((mark) => mark.step)])];
  stops.sort((a, b) => a - b);
  const full = data.projection?.[1][0];
  const last = stops.findLast((step) => step !== full || rowOf.has(step));
  const isNear = full <= last * (1 + NEAR_PROJECTION);
  const firstView = data.room && (isNear || data.ending) ? "room" : "job";
  let view = firstView;
  const valueAt = (step, name) =>
    data[name][rowOf.get(step)] ?? (step === data.ending?.step ? data.ending[name] : null);
  // The readout is about `current`. That follows the pointer, and returns to `chosen` when it leaves.
  let [current, chosen] = [stops.indexOf(last), null];
  // The first step and the number of steps that the reader has zoomed to, if any.
  let zoomed = null;
  let showsCard = true;

  function extent() {
    const end = view === "room" ? stops.at(-1) : last;
    const margin = Math.max((end - stops[0]) / 50, 0.5);
    return [stops[0] - clamp(stops[0] - 0.5, 0.5, margin), end + margin];
  }

  // The highest that the projection and the refused requests reach between two steps.
  function tallestMark(min, max) {
    const requests = data.marks.filter(({ step, live }) => live !== null && step >= min && step <= max);
    const heights = requests.map(({ bytes }) => Math.min(bytes, TALLEST_REQUEST * (data.room ?? bytes)));
    if (view === "room" && max > last && data.projection) {
      const [[from, low], [to, high]] = data.projection;
      heights.push(low + ((high - low) * (Math.min(max, to) - from)) / (to - from));
    }
    return Math.max(0, ...heights);
  }

  // Only the floor's own view leaves out zero, since a slow leak is too small to see beside it.
  function height(_, lowest, highest) {
    const [min, max] = zoomed ? [zoomed[0], zoomed[0] + zoomed[1]] : extent();
    const marks = view === "floor" ? 0 : tallestMark(min, max);
    const top = Math.max(highest ?? 0, marks, view === "room" && showsCard ? data.room : 0, 1024);
    if (view !== "floor" || lowest === null) return [0, 1.12 * top];
    const margin = Math.max((top - lowest) / 8, 512);
    return [Math.max(lowest - margin, 0), top + margin];
  }

  function sizes(_, ticks, __, ___, spacing) {
    const [unit, name] = unitOf(ticks.at(-1));
    const decimals = clamp(Math.ceil(Math.log10(unit / spacing)) + 1, 0, 10);
    return ticks.map((bytes) => (bytes ? `${+(bytes / unit).toFixed(decimals)} ${name}` : "0"));
  }

  const axis = { stroke: () => colour("faint"), ticks: { show: false }, font: `12px ${getComputedStyle(panel).fontFamily}` };
  const powers = (base, most) => Array.from({ length: most }, (_, power) => base ** power);
  const dimensions = () => ({ width: Math.max(box.clientWidth, 200), height: 290 });
  const plot = new uPlot(
    {
      ...dimensions(),
      padding: [20, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { setScale: false }, bind: { dblclick: () => () => reset() } },
      scales: { x: { time: false }, y: { range: height } },
      axes: [
        {
          ...axis,
          size: 32,
          gap: 11,
          space: 90,
          grid: { show: false },
          incrs: powers(10, 17).flatMap((power) => [power, 2 * power, 5 * power]),
          values: (_, steps) => steps.map((step, at) => (at ? "" : "step ") + grouped(step)),
        },
        {
          ...axis,
          size: (_, labels) => 14 + 7 * Math.max(6, ...(labels ?? []).map((label) => label.length)),
          space: 36,
          grid: { stroke: () => colour("line"), width: 1 },
          incrs: powers(2, 56),
          values: sizes,
        },
      ],
      series: [{}, ...SERIES.map((name) => ({
        stroke: () => colour(name),
        fill: () => `${colour(name)}${name === "floor" ? "38" : "14"}`,
        width: name === "reserved" ? 1.5 : 2,
        spanGaps: true,
        points: { show: data.step.length < 16, size: 6, fill: () => colour(name) },
      }))],
      hooks: {
        drawAxes: [(plot) => drawCalendar(plot, data, colour)],
        draw: [(plot) => drawMarks(plot, data, colour)],
        setCursor: [({ cursor }) => cursor.idx != null && cursor.event && read(cursor.idx)],
        setSelect: [endDrag],
        setScale: [({ scales: { x, y } }) => {
          box.dataset.steps = `${Math.ceil(x.min)}-${Math.floor(x.max)}`;
          box.dataset.top = y.max;
        }],
      },
    },
    [stops, ...SERIES.map((name) => stops.map((step) => valueAt(step, name) ?? null))],
    box,
  );

  function read(at) {
    current = at;
    const [step, row] = [stops[at], rowOf.get(stops[at])];
    const parts = [element("b", "", `step ${grouped(step)}`)];
    if (row !== undefined) {
      const phase = element("bdi", "", data.phases[data.phase[row]] ?? "another phase");
      parts.push(element("span", "", `epoch ${grouped(data.epoch[row])}, `, phase));
      for (const name of [...SERIES].reverse()) {
        parts.push(element("span", "", `${name} `, element("b", "", size(data[name][row]))));
      }
      parts.push(element("span", "", `gaps ${size(data.gaps[row])}`));
    } else if (step === data.ending?.step) {
      const { peak, reserved, is_exact } = data.ending;
      parts.push(element("span", "", is_exact ? "peak " : "peak at least ", element("b", "", size(peak))));
      parts.push(element("span", "", "reserved ", element("b", "", size(reserved))));
    }
    for (const { kind, text } of data.marks.filter((mark) => mark.step === step)) {
      parts.push(element("b", MARKS[kind][0], text));
    }
    panel.querySelector(".readout").replaceChildren(...parts.flatMap((part) => [part, " "]));
  }

  // Shows `span` steps from `from` on, or the nearest view that there is.
  function show(from, span) {
    const [start, end] = extent();
    span = Math.min(Math.max(span, 4), end - start);
    const min = clamp(from, start, end - span);
    zoomed = span < end - start ? [min, span] : null;
    showsCard ||= !zoomed;
    plot.batch(() => plot.setScale("x", { min, max: min + span }));
  }

  // As `show`, with an axis that fits those steps and not the whole card.
  function zoomTo(from, span) {
    showsCard = false;
    show(from, span);
  }

  function endDrag({ select: { left, width } }) {
    plot.setSelect({ width: 0, height: 0 }, false);
    const [from, to] = [left, left + width].map((at) => plot.posToVal(at, "x"));
    if (width >= LEAST_DRAG) zoomTo(from, to - from);
  }

  function point(at) {
    chosen = at = clamp(at, 0, stops.length - 1);
    if (stops[at] > extent()[1]) choose("room");
    const { min, max } = plot.scales.x;
    if (stops[at] < min || stops[at] > max) show(stops[at] - (max - min) / 2, max - min);
    plot.setCursor({ left: plot.valToPos(stops[at], "x"), top: 1 }, false);
    read(at);
  }

  // Zooms around the step that the reader has chosen, or else around the middle.
  function zoom(factor) {
    const { min, max } = plot.scales.x;
    const isInView = stops[chosen] >= min && stops[chosen] <= max;
    const pivot = isInView ? stops[chosen] : (min + max) / 2;
    zoomTo(pivot - (pivot - min) * factor, (max - min) * factor);
    if (isInView) point(chosen);
  }

  function choose(wanted) {
    [view, showsCard] = [wanted, true];
    for (const choice of views) press(choice, choice.dataset.view === view);
    plot.batch(() => {
      SERIES.forEach((name, at) => plot.setSeries(at + 1, { show: view !== "floor" || name === "floor" }));
    });
    show(...(zoomed ?? [0, Infinity]));
  }

  function reset() {
    zoomed = chosen = null;
    choose(firstView);
    plot.setCursor({ left: -10, top: -10 }, false);
    read(stops.indexOf(last));
  }

  function nextMark() {
    const marked = data.marks.map(({ step }) => stops.indexOf(step)).sort((a, b) => a - b);
    if (marked.length) point(marked.find((at) => at > current) ?? marked[0]);
  }

  const stride = (event) => (event.shiftKey ? 10 : 1);
  const page = Math.ceil(stops.length / 10);
  const [zoomIn, zoomOut] = [() => zoom(0.5), () => zoom(2)];
  onKeys(box, {
    ArrowLeft: (event) => point(current - stride(event)),
    ArrowRight: (event) => point(current + stride(event)),
    PageUp: () => point(current - page),
    PageDown: () => point(current + page),
    Home: () => point(0),
    End: () => point(stops.indexOf(last)),
    "+": zoomIn,
    "=": zoomIn,
    "-": zoomOut,
    n: nextMark,
    Escape: reset,
  });
  let pressedAt;
  plot.over.addEventListener("mousedown", (event) => (pressedAt = event.clientX));
  plot.over.addEventListener("mouseup", (event) => {
    chosen = Math.abs(event.clientX - pressedAt) < LEAST_DRAG ? current : null;
  });
  plot.over.addEventListener("mouseleave", () => read(chosen ?? stops.indexOf(last)));
  button("in").onclick = zoomIn;
  button("out").onclick = zoomOut;
  button("reset").onclick = reset;
  for (const choice of views) {
    choice.onclick = () => choose(choice.dataset.view);
    choice.hidden = choice.dataset.view === "room" && !data.room;
  }

  const key = (swatch, name) => element("li", "", swatch, element("bdi", "", name));
  const kinds = new Set(data.marks.map(({ kind }) => kind));
  const phases = data.phases.length > 1 ? data.phases.slice(0, 6) : [];
  panel.querySelector(".keys").append(
    ...[...SERIES].reverse().map((name) => key(element("i", name), name)),
    ...[...kinds].map((kind) => key(element("b", MARKS[kind][0], MARKS[kind][1]), MARKS[kind][2])),
    ...(data.marks.some(({ live }) => live !== null) ? [key(element("i", "refused"), "refused request")] : []),
    ...phases.map((name, phase) => key(element("i", `strip ${phaseHue(phase)}`), name)),
  );
  const resizing = new ResizeObserver(() => box.clientWidth && plot.setSize(dimensions()));
  resizing.observe(box);
  panel.addEventListener("themechange", () => plot.redraw(false, true));
  panel.addEventListener("leave", () => {
    resizing.disconnect();
    plot.destroy();
  });
  reset();
}

