// The theme, the switch between devices, and starting a device's charts when it is first shown.

const CHARTS = { timeline, flame, segments };
const THEME_KEY = "vramscope-theme";

function tellCharts(what) {
  for (const chart of document.querySelectorAll("[data-chart]")) chart.dispatchEvent(new Event(what));
}

// The theme is the system's, unless the reader has chosen the other one.
function startTheme() {
  const button = document.getElementById("theme");
  const system = matchMedia("(prefers-color-scheme: dark)");
  let chosen = ifAllowed(() => localStorage.getItem(THEME_KEY));
  const isDark = () => (chosen ? chosen === "dark" : system.matches);
  function apply() {
    document.getElementById("dark").media = isDark() ? "screen" : "not all";
    press(button, isDark());
    tellCharts("themechange");
  }
  button.onclick = () => {
    chosen = isDark() !== system.matches ? null : isDark() ? "light" : "dark";
    ifAllowed(() => (chosen ? localStorage.setItem(THEME_KEY, chosen) : localStorage.removeItem(THEME_KEY)));
    apply();
  };
  system.onchange = apply;
  apply();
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

// The browser restores no control, so the address alone says which device is shown after Back.
function startDevices() {
  const choices = [...document.querySelectorAll("[name=device]")];
  for (const choice of choices) {
    choice.onchange = () => {
      const address = new URLSearchParams(location.hash.slice(1));
      address.set("device", choice.value);
      ifAllowed(() => history.replaceState(null, "", `#${address}`));
      showDevice(choice.value);
    };
  }
  const chosen = choices.find((it) => it.value === recalled("device")) ?? choices.find((it) => it.defaultChecked);
  if (!chosen) return;
  chosen.checked = true;
  showDevice(chosen.value);
}

function startMain() {
  for (const button of document.querySelectorAll(".more")) {
    let otherLabel = "Show fewer";
    button.onclick = () => {
      button.setAttribute("aria-expanded", button.getAttribute("aria-expanded") !== "true");
      [button.textContent, otherLabel] = [otherLabel, button.textContent];
    };
  }
  // In a frame made from `srcdoc`, as in a notebook, following a link would load the outer page.
  for (const link of document.querySelectorAll("a[href^='#']:not(#ranks a)")) {
    link.onclick = (event) => {
      event.preventDefault();
      const target = document.getElementById(link.getAttribute("href").slice(1));
      target.tabIndex = -1;
      target.focus({ preventScroll: true });
      target.scrollIntoView();
    };
  }
  startDevices();
}

document.documentElement.classList.add("scripted");
startTheme();
startProcesses(startMain);
