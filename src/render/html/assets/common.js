// What the charts share. Text from the job reaches the page only through `element` and `append`, or as
// markup that was escaped when the page was written.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const grouped = (number) => Math.round(number).toLocaleString("en-US");
const count = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;
const clamp = (number, low, high) => Math.min(Math.max(number, low), high);
const percent = (part, whole) => `${(100 * part) / (whole || 1)}%`;
const press = (button, pressed) => button.setAttribute("aria-pressed", pressed);

const UNITS = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]];
const unitOf = (bytes) => UNITS.find(([unit]) => bytes >= unit) ?? UNITS.at(-1);

function size(bytes) {
  const [unit, name] = unitOf(bytes);
  return `${(bytes / unit).toFixed(unit === 1 ? 0 : 1)} ${name}`;
}

// A sandboxed frame, as in a notebook, refuses storage and history. The page then remembers nothing.
function ifAllowed(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

// The choices that the page's address records, as in `#process=3&device=1`.
const recalled = (name) => new URLSearchParams(location.hash.slice(1)).get(name);

// A chart's keys. Those with Ctrl, Alt or Meta stay the browser's. The chart's readout is kept in
// the window, and so is the item that it describes.
function onKeys(chart, actions) {
  function reveal() {
    const readout = chart.parentNode.querySelector(".readout");
    for (const part of [readout, chart.querySelector(".current")]) part?.scrollIntoView({ block: "nearest" });
  }
  chart.addEventListener("keyup", (event) => event.key === "Tab" && reveal());
  chart.addEventListener("keydown", (event) => {
    const action = actions[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!action || event.ctrlKey || event.altKey || event.metaKey) return;
    event.preventDefault();
    action(event);
    reveal();
  });
}

// Moves the one `.current` below `parent` to `target`.
function makeCurrent(parent, target) {
  parent.querySelector(".current")?.classList.remove("current");
  target?.classList.add("current");
}

