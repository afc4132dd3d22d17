// The map of segments: a bar for each, and in it a box for each stretch of like blocks.

const SEGMENTS_AT_FIRST = 12;

function segments(panel, [owners, all]) {
  const map = panel.querySelector(".map");
  const more = panel.querySelector(".more");
  const choices = [...panel.querySelectorAll("[data-owner]")];
  const placeOf = new WeakMap();
  let [row, column, chosen] = [0, 0, null];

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
    const shown = more.getAttribute("aria-expanded") === "true" ? all : all.slice(0, SEGMENTS_AT_FIRST);
    map.replaceChildren(...shown.map((segment, row) => {
      const boxes = segment.stretches.map((stretch, column) => stretchBox(segment, stretch, [row, column]));
      const pins = segment.pinned ? `${size(segment.pinned)} pinned` : "";
      return element("div", "", element("b", "", size(segment.bytes)), element("div", "bar", ...boxes), element("span", "faint", pins));
    }));
    read(Math.min(row, shown.length - 1), column);
  }

  function describe(segment, [bytes, free, pending, blocks, owner]) {
    if (free === bytes) return [`${size(bytes)} free${segment.pinned ? ", but pinned" : ""}`];
    const extras = [pending && `, ${size(pending)} of it pending`, free && `, with ${size(free)} free between`];
    const whose = `${size(bytes - free)} in ${count(blocks, "block")} ${free ? "mostly " : ""}from `;
    return [whose, element("bdi", "", owners[owner]), ...extras.filter(Boolean)];
  }

  function read(newRow, newColumn, byKey) {
    if (Math.min(newRow, all.length - 1) >= map.children.length) more.click();
    row = clamp(newRow, 0, all.length - 1);
    const segment = all[row];
    column = clamp(newColumn, 0, Math.max(segment.stretches.length - 1, 0));
    makeCurrent(map, map.children[row].querySelector(".bar").children[column], byKey);
    const stretch = segment.stretches[column];
    panel.querySelector(".readout").replaceChildren(
      element("b", "", ...(stretch ? describe(segment, stretch) : [])),
      " ",
      element("span", "", `in a segment of ${size(segment.bytes)} ${segment.about}`),
    );
  }

  onKeys(map, {
    ArrowLeft: () => read(row, column - 1, true),
    ArrowRight: () => read(row, column + 1, true),
    ArrowUp: () => read(row - 1, 0, true),
    ArrowDown: () => read(row + 1, 0, true),
    Home: () => read(0, 0, true),
    End: () => read(all.length - 1, 0, true),
  });
  map.onmousemove = map.onclick = (event) => {
    const place = placeOf.get(event.target.closest(".bar > span"));
    if (place && (place[0] !== row || place[1] !== column)) read(...place);
  };
  choices.forEach((button, owner) => {
    button.onclick = () => {
      chosen = chosen === owner ? null : owner;
      choices.forEach((other, at) => press(other, at === chosen));
      draw();
    };
  });
  more.hidden = all.length <= SEGMENTS_AT_FIRST;
  more.textContent = `Show ${all.length - SEGMENTS_AT_FIRST} more`;
  more.addEventListener("click", draw);
  column = Math.max(all[0].stretches.findIndex(([bytes, free]) => free < bytes), 0);
  draw();
}

