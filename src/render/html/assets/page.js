// The theme, the switch between devices, and starting a device's charts when it is first shown.

const CHARTS = { timeline, flame, segments };

function startTheme() {
  const button = document.getElementById("theme");
  const system = matchMedia("(prefers-color-scheme: dark)");
  function use(dark) {
    document.getElementById("dark").media = dark ? "screen" : "not all";
    press(button, dark);
    document.dispatchEvent(new Event("themechange"));
  }
  button.onclick = () => use(button.getAttribute("aria-pressed") !== "true");
  system.onchange = () => use(system.matches);
  use(system.matches);
}

// One chart that fails leaves the others working.
function startChart(panel) {
  const holder = panel.querySelector("script");
  if (!holder) return;
  holder.remove();
  try {
    CHARTS[panel.dataset.chart](panel, JSON.parse(holder.textContent));
  } catch (error) {
    panel.replaceWith(element("p", "missing", "This chart could not be drawn."));
    console.error(error);
  }
}

function showDevice(number) {
  for (const device of document.querySelectorAll(".device")) {
    device.hidden = device.dataset.device !== number;
    if (!device.hidden) device.querySelectorAll("[data-chart]").forEach(startChart);
  }
}

document.documentElement.classList.add("scripted");
startTheme();
for (const button of document.querySelectorAll(".more")) {
  let otherLabel = "Show fewer";
  button.onclick = () => {
    button.setAttribute("aria-expanded", button.getAttribute("aria-expanded") !== "true");
    [button.textContent, otherLabel] = [otherLabel, button.textContent];
  };
}
// In a frame made from `srcdoc`, as in a notebook, following a link would load the outer page.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = (event) => {
    event.preventDefault();
    const target = document.getElementById(link.getAttribute("href").slice(1));
    target.tabIndex = -1;
    target.focus({ preventScroll: true });
    target.scrollIntoView();
  };
}
for (const choice of document.querySelectorAll("[name=device]")) {
  choice.onchange = () => showDevice(choice.value);
  if (choice.checked) showDevice(choice.value);
}
