// The flame graph. Only the calls below the zoomed one that are wide enough to see are drawn.

const FLAME_ROW = 24;
const MAX_NAME = 44;
const NARROWEST_LABEL = 1 / 60;
const NARROWEST_CALL = 1 / 1000;

function flameTree(data, flat) {
  const open = [];
  return flat.map(([depth, name, bytes, blocks, blamed]) => {
    const [call, file, line, library, excerpt] = data.names[name];
    const path = data.files[file];
    const parent = open[depth - 1];
    const elder = parent?.children.at(-1);
    const start = elder ? elder.start + elder.bytes : (parent?.start ?? 0);
    const place = path === undefined ? "" : `${path.split("/").at(-1)}:${line}`;
    const node = { depth, call, path, place, line, library, excerpt, bytes, blocks, blamed, parent, start };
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
  let [measure, nodes, zoomed, current] = ["peak"];

  const sourceOf = (node) => document.getElementById("sources")?.children[node.excerpt];
  const isWithin = (node, outer) => node === outer || (node?.depth > outer.depth && isWithin(node.parent, outer));
  const matches = (node) => `${node.call} ${node.path ?? ""}:${node.line}`.toLowerCase().includes(search.value.toLowerCase());

  // In a script most calls are in one function, so the line's text says more than its name.
  function label(node) {
    const text = sourceOf(node)?.querySelector("mark")?.textContent.trim() || node.call;
    const name = text.length > MAX_NAME ? `${text.slice(0, MAX_NAME)}…` : text;
    return [element("b", "", name), ` ${size(node.bytes)} `, element("bdi", "", node.place)];
  }

  function box(node) {
    const isAbove = node.depth < zoomed.depth;
    const kind = node.blamed >= 0.9 * node.bytes ? "blamed" : node.library ? "library" : "own";
    const made = element("div", kind, ...(node.bytes < zoomed.bytes * NARROWEST_LABEL ? [] : label(node)));
    made.classList.toggle("dim", search.value ? !matches(node) : isAbove);
    made.style.top = `${node.depth * FLAME_ROW}px`;
    made.style.left = isAbove ? 0 : percent(node.start - zoomed.start, zoomed.bytes);
    made.style.width = isAbove ? "100%" : percent(node.bytes, zoomed.bytes);
    if (node.blamed && kind !== "blamed") made.style.setProperty("--part", percent(node.blamed, node.bytes));
    nodeOf.set(made, node);
    return (node.box = made);
  }

  function draw() {
    const isWide = (node) => node.bytes >= zoomed.bytes * NARROWEST_CALL || isWithin(current, node);
    const shown = nodes.filter((node) => isWithin(zoomed, node) || (isWithin(node, zoomed) && isWide(node)));
    graph.replaceChildren(...shown.map(box));
    graph.style.height = `${(1 + Math.max(...shown.map((node) => node.depth))) * FLAME_ROW}px`;
    const found = (node) => matches(node) ? node.bytes : node.children.reduce((sum, child) => sum + found(child), 0);
    panel.querySelector("output").value = search.value && `${size(found(nodes[0]))} found`;
  }

  function read(node, byKey) {
    current = node;
    if (!node.box?.isConnected) {
      if (!isWithin(node, zoomed)) zoomed = node;
      draw();
    }
    makeCurrent(graph, node.box, byKey);
    const share = +((100 * node.bytes) / nodes[0].bytes).toFixed(1);
    const facts = element(
      "div", "",
      element("b", "", node.call), " ",
      element("bdi", "faint", node.path === undefined ? "" : `${node.path}:${node.line}`),
      element("div", "", `${size(node.bytes)} in ${count(node.blocks, "block")}, ${share}% of the ${measure}`),
      element("div", "bad", node.blamed ? `${size(node.blamed)} is named in a finding` : ""),
    );
    readout.replaceChildren(facts, sourceOf(node)?.cloneNode(true) ?? "");
  }

  function zoom(node, byKey) {
    zoomed = node;
    draw();
    read(node, byKey);
  }

  function load() {
    measures.forEach((button) => press(button, button.dataset.measure === measure));
    nodes = flameTree(data, data.trees[measure + (libraries.checked ? "-library" : "")]);
    graph.hidden = !nodes[0].bytes;
    if (graph.hidden) return readout.replaceChildren(`This report has no blocks for the ${measure}.`);
    // It opens at the user's innermost line on the way to the most blamed bytes, or the most bytes.
    const weight = (node) => (nodes[0].blamed ? node.blamed : node.bytes);
    zoomed = current = nodes[0];
    for (let node = zoomed; node; node = node.children.reduce((a, b) => (a && weight(a) >= weight(b) ? a : b), null)) {
      if (!node.library) current = node;
    }
    draw();
    read(current);
  }

  function sideways(by) {
    const row = nodes.filter((node) => node.depth === current.depth && (isWithin(node, zoomed) || node === current));
    read(row[row.indexOf(current) + by] ?? current, true);
  }

  onKeys(graph, {
    ArrowLeft: () => sideways(-1),
    ArrowRight: () => sideways(1),
    ArrowUp: () => read(current.parent ?? current, true),
    ArrowDown: () => read(current.children[0] ?? current, true),
    Home: () => read(nodes[0], true),
    Enter: () => zoom(current, true),
    " ": () => zoom(current, true),
    Escape: () => zoom(nodes[0], true),
  });
  const pointed = (event) => nodeOf.get(event.target.closest(".graph > div"));
  graph.onmousemove = (event) => pointed(event) && pointed(event) !== current && read(pointed(event));
  graph.onclick = (event) => pointed(event) && zoom(pointed(event));
  for (const button of measures) {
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

