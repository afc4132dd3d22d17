// What the timeline draws besides its series: epochs, phases, the card's limit, errors with their
// requests, and the projection. `colour` gives the value of one of the style sheet's colours.

const MARKS = {
  fatal: ["bad", "✕", "out of memory"],
  recovered: ["warn", "✕", "recovered error"],
  rescued: ["good", "✕", "rescued"],
  miss: ["warn", "▲", "near miss"],
  full: ["bad", "●", "projected exhaustion"],
};
// The hues that are least like the series' own come first.
const phaseHue = (phase) => `hue${(phase + 2) % 6}`;

function pen(plot, colour) {
  const { ctx, bbox } = plot;
  const ratio = uPlot.pxRatio;
  return {
    ratio,
    x: (step) => plot.valToPos(step, "x", true),
    y: (bytes) => plot.valToPos(bytes, "y", true),
    line(name, width, dashes, from, to) {
      ctx.strokeStyle = colour(name);
      ctx.lineWidth = width * ratio;
      ctx.setLineDash(dashes.map((length) => length * ratio));
      ctx.beginPath();
      ctx.moveTo(...from);
      ctx.lineTo(...to);
      ctx.stroke();
    },
    text(name, align, words, x, y) {
      ctx.font = `${12 * ratio}px ${getComputedStyle(document.body).fontFamily}`;
      Object.assign(ctx, { fillStyle: colour(name), textAlign: align, textBaseline: "bottom" });
      ctx.fillText(words, x, y);
    },
    // uPlot remembers the context's settings, so they are put back.
    within(draw) {
      ctx.save();
      ctx.beginPath();
      ctx.rect(bbox.left, 0, bbox.width, ctx.canvas.height);
      ctx.clip();
      draw();
      ctx.restore();
    },
  };
}

function drawCalendar(plot, data, colour) {
  const { ctx, bbox } = plot;
  const { ratio, x, line, text, within } = pen(plot, colour);
  const bottom = bbox.top + bbox.height;
  const start = (row) => x(row ? data.step[row - 1] + 0.5 : 0);
  const manyEpochs = data.epoch[0] !== data.epoch.at(-1);
  within(() => {
    let [lastLine, lastLabel] = [-Infinity, -Infinity];
    data.step.forEach((step, row) => {
      if (data.phases.length > 1) {
        const left = Math.round(Math.max(start(row), 0));
        const right = Math.round(Math.min(x(step + 0.5), ctx.canvas.width));
        ctx.fillStyle = colour(phaseHue(data.phase[row]));
        if (right > left) ctx.fillRect(left, bottom + 2 * ratio, right - left, 5 * ratio);
      }
      const opens = !row || data.epoch[row] !== data.epoch[row - 1];
      const at = row ? start(row) : x(step);
      if (!manyEpochs || !opens || at < bbox.left || at < lastLine + 14 * ratio) return;
      line("line", 1, [], [at, bbox.top], [at, bottom]);
      lastLine = at;
      const words = `epoch ${grouped(data.epoch[row])}`;
      const width = 7.5 * ratio * words.length;
      if (at < lastLabel || at + width > bbox.left + bbox.width) return;
      text("faint", "left", words, at + 3 * ratio, bbox.top - 3 * ratio);
      lastLabel = at + width + 8 * ratio;
    });
  });
}

function drawMarks(plot, data, colour) {
  const { ctx, bbox } = plot;
  const { ratio, x, y, line, text, within } = pen(plot, colour);
  const [left, right, top] = [bbox.left, bbox.left + bbox.width, bbox.top];
  within(() => {
    if (data.room && y(data.room) >= top && y(data.room) < top + bbox.height) {
      const level = y(data.room);
      line("faint", 1, [4, 4], [left, level], [right, level]);
      text("faint", "left", `room for ${size(data.room)}`, left + 6 * ratio, level - 2 * ratio);
    }
    if (data.projection) {
      // Dashes are slow to draw on a line that runs far outside the canvas.
      const [[from, low], [to, high]] = data.projection;
      const end = Math.min(to, plot.scales.x.max);
      const reached = low + ((high - low) * (end - from)) / (to - from);
      const isInSight = end > from && y(reached) >= top && y(low) <= top + bbox.height;
      if (isInSight) line("bad", 2, [6, 4], [x(from), y(low)], [x(end), y(reached)]);
    }
    for (const { kind, step, bytes, live } of data.marks) {
      const [name, glyph] = MARKS[kind];
      const [across, down, arm] = [x(step), clamp(y(bytes), top, top + bbox.height), 5 * ratio];
      if (across < left || across > right) continue;
      if (live !== null) {
        const height = Math.max(clamp(y(live), top, top + bbox.height) - down, 2 * ratio);
        ctx.fillStyle = `${colour("bad")}66`;
        ctx.fillRect(across - arm, down, 2 * arm, height);
      }
      if (kind !== "miss") line(name, 1, [2, 3], [across, down], [across, top + bbox.height]);
      if (glyph === "✕") {
        for (const tilt of [arm, -arm]) {
          line(name, 2.5, [], [across - arm, down - tilt], [across + arm, down + tilt]);
        }
        continue;
      }
      ctx.fillStyle = colour(name);
      ctx.beginPath();
      if (kind === "full") ctx.arc(across, down, arm, 0, 2 * Math.PI);
      else for (const [dx, dy] of [[0, -2.6], [1, -0.8], [-1, -0.8]]) ctx.lineTo(across + dx * arm, down + dy * arm);
      ctx.fill();
    }
  });
}

