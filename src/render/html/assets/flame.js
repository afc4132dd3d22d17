// The flame graph. Only the calls below the zoomed one that are wide enough to see are drawn.

const FLAME_ROW = 24;
const MAX_NAME = 44;
const NARROWEST_LABEL = 1 / 60;
const NARROWEST_CALL = 1 / 1000;
// The graph opens on the first of these measures in which the findings name this much.
const OPENINGS = ["gaps", "peak", "survivors"];
const NOTABLE = 1 / 10;

function flameTree(data, flat) {
  const open = [];
  return flat.map(([depth, name, bytes, blocks, blamed]) => {
    const [call, place, folder, library, excerpt] = data.names[name];
    const path = (data.folders[folder] ?? "") + place;
    const parent = open[depth - 1];
    const elder = parent?.children.at(-1);
    const start = elder ? elder.start + elder.bytes : (parent?.start ?? 0);
    const node = { depth, call, path, place, library, excerpt, bytes, blocks, blamed, parent, start };
    parent?.children.push(node);
    return (open[depth] = Object.assign(node, { children: [] }));
  });
}

function flame(panel, data) {
  const graph = panel.querySelector(".graph");
  const readout = panel.querySelector(".readout");
  const libraries = panel.querySelector("[type=checkbox]");
  const search = panel.querySelector("[type=search]");
  const measures = [...panel.querySelectorAll("[data-measure]")];
  const nodeOf = new WeakMap();
  const isNotable = ([[, , bytes, , blamed]]) => blamed > 0 && blamed >= NOTABLE * bytes;
  const firstMeasure = OPENINGS.find((name) => data.trees[name] && isNotable(data.trees[name])) ?? "peak";
  let [measure, nodes, zoomed, current] = [firstMeasure];

  const sourceOf = (node) => document.getElementById("sources")?.children[node.excerpt];
  const isWithin = (node, outer) => node === outer || (node?.depth > outer.depth && isWithin(node.parent, outer));
  // In a script most calls are in one function, so the line's text says more than its name.
  const textOf = (node) => (node.text ??= sourceOf(node)?.querySelector("mark")?.textContent.trim() || node.call);
  const plain = (text) => text.replace(/\s+/g, " ").trim().toLowerCase();
  const sought = () => plain(search.value).replace(/…$/, "");
  const matches = (node) =>
    [`${textOf(node)} ${size(node.bytes)} ${node.place}`, `${node.call} ${node.path}`].some((text) => plain(text).includes(sought()));

  function label(node) {
    const text = textOf(node);
    const name = text.length > MAX_NAME ? `${text.slice(0, MAX_NAME)}…` : text;
    return [element("b", "", name), ` ${size(node.bytes)} `, element("bdi", "", node.place)];
  }

  function box(node) {
    const isAbove = node.depth < zoomed.depth;
    const kind = node.blamed >= 0.9 * node.bytes ? "blamed" : node.library ? "library" : "own";
    const made = element("div", kind, ...(node.bytes < zoomed.bytes * NARROWEST_LABEL ? [] : label(node)));
    made.classList.toggle("dim", sought() ? !matches(node) : isAbove);
    made.classList.toggle("found", Boolean(sought()) && matches(node));
    made.style.top = `${node.depth * FLAME_ROW}px`;
    made.style.left = isAbove ? 0 : percent(node.start - zoomed.start, zoomed.bytes);
    made.style.width = isAbove ? "100%" : percent(node.bytes, zoomed.bytes);
    if (node.blamed && kind !== "blamed") made.style.setProperty("--part", percent(node.blamed, node.bytes));
    nodeOf.set(made, node);
    return (node.box = made);
  }

  function draw() {
    const isWide = (node) => node.bytes >= zoomed.bytes * NARROWEST_CALL || isWithin(current, node) || (sought() && matches(node));
    const shown = nodes.filter((node) => isWithin(zoomed, node) || (isWithin(node, zoomed) && isWide(node)));
    graph.replaceChildren(...shown.map(box));
    graph.style.height = `${(1 + Math.max(...shown.map((node) => node.depth))) * FLAME_ROW}px`;
    const found = (node) => matches(node) ? node.bytes : node.children.reduce((sum, child) => sum + found(child), 0);
    panel.querySelector("output").value = sought() && `${size(found(nodes[0]))} found`;
  }

  function read(node) {
    current = node;
    if (!node.box?.isConnected) {
      if (!isWithin(node, zoomed)) zoomed = node;
      draw();
    }
    makeCurrent(graph, node.box);
    const share = +((100 * node.bytes) / nodes[0].bytes).toFixed(1);
    const facts = element(
      "div", "",
      element("b", "", node.call), " ",
      element("bdi", "faint", node.path),
      element("div", "", `${size(node.bytes)} ${measure === "gaps" ? "pinned by" : "in"} ${count(node.blocks, "block")}, ${share}% of the ${measure}`),
      element("div", "bad", node.blamed ? `${size(node.blamed)} is named in a finding` : ""),
    );
    readout.replaceChildren(facts, sourceOf(node)?.cloneNode(true) ?? "");
  }

  function zoom(node) {
    zoomed = node;
    draw();
    read(node);
  }

  function load() {
    measures.forEach((button) => press(button, button.dataset.measure === measure));
    nodes = flameTree(data, data.trees[measure + (libraries.checked ? "-library" : "")]);
    graph.hidden = !nodes[0].bytes;
    if (graph.hidden) return readout.replaceChildren(`This report has no blocks for the ${measure}.`);
    // It opens at the user's innermost line that is wide enough for a label, on the way to the most
    // blamed bytes. If those are too few to see, it goes by all bytes.
    const least = NARROWEST_LABEL * nodes[0].bytes;
    const weight = (node) => (nodes[0].blamed >= least ? node.blamed : node.bytes);
    const heaviest = (node) => node.children.reduce((a, b) => (a && weight(a) >= weight(b) ? a : b), null);
    zoomed = current = nodes[0];
    for (let node = zoomed; node?.bytes >= least; node = heaviest(node)) {
      if (!node.library) current = node;
    }
    draw();
    read(current);
  }

  function sideways(by) {
    const row = nodes.filter((node) => node.depth === current.depth && (isWithin(node, zoomed) || node === current));
    read(row[row.indexOf(current) + by] ?? current);
  }

  function reset() {
    search.value = "";
    load();
  }

  onKeys(graph, {
    ArrowLeft: () => sideways(-1),
    ArrowRight: () => sideways(1),
    ArrowUp: () => read(current.parent ?? current),
    ArrowDown: () => read(current.children[0] ?? current),
    Home: () => read(nodes[0]),
    Enter: () => zoom(current),
    " ": () => zoom(current),
    Escape: reset,
  });
  const pointed = (event) => nodeOf.get(event.target.closest(".graph > div"));
  graph.onmousemove = (event) => pointed(event) && pointed(event) !== current && read(pointed(event));
  graph.onclick = (event) => pointed(event) && zoom(pointed(event));
  panel.querySelector("[data-do=reset]").onclick = reset;
  for (const button of measures) {
    button.hidden = !data.trees[button.dataset.measure];
    button.onclick = () => {
      measure = button.dataset.measure;
      load();
    };
  }
  libraries.onchange = load;
  search.oninput = () => {
    if (graph.hidden) return;
    draw();
    read(current);
  };
  load();
}

