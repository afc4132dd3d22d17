// The map of segments: a bar for each, and in it a box for each stretch of like blocks.

const SEGMENTS_AT_FIRST = 12;

function segments(panel, [owners, all]) {
  const map = panel.querySelector(".map");
  const more = panel.querySelector(".more");
  const choices = [...panel.querySelectorAll("[data-owner]")];
  const placeOf = new WeakMap();
  const readout = panel.querySelector(".readout");
  // `listed` has the segments with blocks of the chosen owner, or all if none is chosen.
  let [row, column, chosen, listed] = [0, 0, null, all];
  const isWanted = ([bytes, free, , , owner]) => free < bytes && (chosen === null || owner === chosen);
  const isExpanded = () => more.getAttribute("aria-expanded") === "true";

  function stretchBox(segment, [bytes, free, pending, , owner], place) {
    const emptiness = segment.pinned ? "gap" : "free";
    const made = element("span", free ? emptiness : "");
    made.style.flex = `${bytes / (segment.bytes || 1) * 1000} 1 0`;
    if (free < bytes) {
      const hue = owner < choices.length ? `hue${owner}` : "hue";
      const used = element("i", pending ? "waiting" : hue);
      used.style.width = percent(bytes - free, bytes);
      used.classList.toggle("dim", chosen !== null && owner !== chosen);
      made.append(used);
      made.classList.add("used");
    }
    placeOf.set(made, place);
    return made;
  }

  function draw() {
    const shown = isExpanded() ? listed : listed.slice(0, SEGMENTS_AT_FIRST);
    map.replaceChildren(...shown.map((segment, row) => {
      const boxes = segment.stretches.map((stretch, column) => stretchBox(segment, stretch, [row, column]));
      const pins = segment.pinned ? `${size(segment.pinned)} pinned` : "";
      return element("div", "", element("b", "", size(segment.bytes)), element("div", "bar", ...boxes), element("span", "faint", pins));
    }));
    more.hidden = listed.length <= SEGMENTS_AT_FIRST;
    more.textContent = isExpanded() ? "Show fewer" : `Show ${listed.length - SEGMENTS_AT_FIRST} more`;
    read(Math.min(row, shown.length - 1), column);
  }

  function choose(owner) {
    chosen = owner;
    choices.forEach((button, at) => press(button, at === chosen));
    listed = chosen === null ? all : all.filter((segment) => segment.stretches.some(isWanted));
    [row, column] = [0, Math.max(listed[0]?.stretches.findIndex(isWanted) ?? 0, 0)];
    draw();
    map.scrollTop = 0;
  }

  function describe(segment, [bytes, free, pending, blocks, owner]) {
    if (free === bytes) return [`${size(bytes)} free${segment.pinned ? ", but pinned" : ""}`];
    const extras = [pending && `, ${size(pending)} of it pending`, free && `, with ${size(free)} free between`];
    const whose = `${size(bytes - free)} in ${count(blocks, "block")} ${free ? "mostly " : ""}from `;
    return [whose, element("bdi", "", owners[owner]), ...extras.filter(Boolean)];
  }

  function read(newRow, newColumn) {
    if (!listed.length) return readout.replaceChildren("Its segments were left off this page.");
    if (Math.min(newRow, listed.length - 1) >= map.children.length) more.click();
    row = clamp(newRow, 0, listed.length - 1);
    const segment = listed[row];
    column = clamp(newColumn, 0, Math.max(segment.stretches.length - 1, 0));
    makeCurrent(map, map.children[row].querySelector(".bar").children[column]);
    const stretch = segment.stretches[column];
    readout.replaceChildren(
      element("b", "", ...(stretch ? describe(segment, stretch) : [])),
      " ",
      element("span", "", `in a segment of ${size(segment.bytes)} ${segment.about}`),
    );
  }

  onKeys(map, {
    ArrowLeft: () => read(row, column - 1),
    ArrowRight: () => read(row, column + 1),
    ArrowUp: () => read(row - 1, 0),
    ArrowDown: () => read(row + 1, 0),
    Home: () => read(0, 0),
    End: () => read(listed.length - 1, 0),
  });
  map.onmousemove = map.onclick = (event) => {
    const place = placeOf.get(event.target.closest(".bar > span"));
    if (place && (place[0] !== row || place[1] !== column)) read(...place);
  };
  choices.forEach((button, owner) => (button.onclick = () => choose(chosen === owner ? null : owner)));
  more.addEventListener("click", draw);
  choose(null);
}

