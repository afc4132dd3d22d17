// The switch between the processes of a run. Each is the markup of a title, a header and the main part.

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

// What stands for a process that the page does not have: its outcome, and how to open it.
function outline(link, folder, why) {
  const path = link.dataset.file.startsWith("/") ? link.dataset.file : `${folder.replace(/\/$/, "")}/${link.dataset.file}`;
  const ways = [
    `vramscope report '${path.replaceAll("'", "'\\''")}' --html page.html`,
    `vramscope.report(${JSON.stringify(path)})`,
  ];
  const panel = element(
    "section", `panel ${link.closest("dd").className}`,
    element("h1", "", link.textContent),
    element("p", "lead", link.title),
    element("p", "note", `${why} The command, or the call in Python, opens it in full.`),
    ...ways.map((way) => element("pre", "command", way)),
  );
  return Object.assign(panel, { id: "verdict" });
}

// `start` brings the main part to life, and is called whenever that has been replaced.
function startProcesses(start) {
  const run = document.querySelector("#ranks[data-folder]");
  if (!run) return start();
  const menu = document.getElementById("process");
  const parts = ["title", "header ul", "main"].map((selector) => document.querySelector(selector));
  const [title, header, main] = parts;
  const keyOf = (link) => link.getAttribute("href").split("=")[1];
  const links = new Map([...run.querySelectorAll("a")].map((link) => [keyOf(link), link]));
  const opening = run.querySelector("[aria-current]");
  const first = opening ? keyOf(opening) : "";
  run.remove();
  const firstMarkup = parts.map((part) => part.innerHTML);
  let wanted;

  async function show(key) {
    wanted = key = links.has(key) ? key : first;
    const packed = document.getElementById(`process-${key}`)?.textContent;
    const markup = key === first ? firstMarkup : packed && (await unpack(packed).catch(() => null));
    if (key !== wanted) return;
    tellCharts("leave");
    if (markup) {
      parts.forEach((part, at) => (part.innerHTML = markup[at]));
    } else {
      const why = packed ? "This browser cannot unpack its report." : "Its report is not in this page.";
      title.textContent = `${links.get(key).textContent} · vramscope`;
      header.replaceChildren();
      main.replaceChildren(outline(links.get(key), run.dataset.folder, why));
    }
    main.querySelector("#verdict").after(run);
    run.querySelector("[aria-current]")?.removeAttribute("aria-current");
    links.get(key)?.setAttribute("aria-current", true);
    menu.value = key;
    start();
  }

  function choose(key) {
    ifAllowed(() => history.pushState(null, "", `#process=${key}`));
    return show(key);
  }

  for (const [key, link] of [...links].sort(([a], [b]) => a - b)) {
    menu.add(new Option(`${link.textContent}: ${link.title.split(/,| at /)[0].toLowerCase()}`, key));
    link.classList.toggle("absent", key !== first && !document.getElementById(`process-${key}`));
    link.onclick = async (event) => {
      event.preventDefault();
      await choose(key);
      menu.focus();
    };
  }
  menu.hidden = links.size < 2;
  menu.onchange = () => choose(menu.value);
  addEventListener("hashchange", () => show(recalled("process")));
  show(recalled("process"));
}

