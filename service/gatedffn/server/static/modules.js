// The resident modules, and one row's way through the chosen one.
import { $, format, html } from "./dom.js";
import { Plot } from "./plot.js";
import { remember, updater } from "./section.js";

const FAINT = 0.01; // of the largest hidden activation
const SHOWN_OUTPUTS = 6;
const USUAL_TOP_K = 2;
const KEPT_FIELDS = ["filter", "x", "expert-ids", "expert-weights"];

// Sets the section up, and gives the function that lists the server's modules in it.
export function modulesSection(api) {
  const plot = new Plot($("bars"));
  const send = updater($("modules"), load, show);
  const saved = remember($("modules"), () => ({ chosen, texts: KEPT_FIELDS.map((id) => $(id).value) }));
  let chosen = saved?.chosen;
  saved?.texts.forEach((text, i) => ($(KEPT_FIELDS[i]).value = text));

  async function load() {
    const { name, d_model, experts } = chosen;
    const body = { x: parseNumbers($("x").value) };
    if (body.x.length !== d_model) {
      throw new Error(`${name} needs ${d_model} numbers, but the row has ${body.x.length}.`);
    }
    if (experts) {
      body.expert_ids = parseNumbers($("expert-ids").value);
      body.expert_weights = parseNumbers($("expert-weights").value);
      if (!body.expert_ids.length || body.expert_ids.length !== body.expert_weights.length) {
        throw new Error("A mixture needs at least one expert id, and one weight for each id.");
      }
    }
    const path = `ffn?${new URLSearchParams({ module: name, ...(!experts && { hidden: true }) })}`;
    return { ...(await api.call(path, body)), command: api.curl(path, body) };
  }

  function show(response) {
    $("response").hidden = !response;
    if (!response) return;
    const { hidden, y, command } = response;
    plot.showBars(hidden ?? y);
    $("bars-title").replaceChildren(...(hidden ? describeHidden(hidden) : ["Output: the experts' weighted sum"]));
    const rest = y.length > SHOWN_OUTPUTS ? [`… ${y.length - SHOWN_OUTPUTS} more`] : [];
    $("y").textContent = `[${[...y.slice(0, SHOWN_OUTPUTS).map((value) => format(value)), ...rest].join(", ")}]`;
    $("curl").value = command;
    $("copy").textContent = "Copy curl";
  }

  // The row and the routes stay for as long as they fit, so that modules can be compared on them.
  function choose(module) {
    if (module.d_model !== chosen?.d_model) fillRow(module);
    if (String(module.expert_ids) !== String(chosen?.expert_ids)) fillRoutes(module);
    chosen = module;
    $("x-title").replaceChildren(`A row of ${module.d_model} numbers for `, html("strong", {}, module.name));
    $("routes").hidden = !module.experts;
    send();
  }

  function filter() {
    const wanted = $("filter").value.trim().toLowerCase();
    const labels = [...$("list").children];
    const nameOf = (label) => label.querySelector("strong").textContent.toLowerCase();
    for (const label of labels) label.hidden = !nameOf(label).includes(wanted);
    $("no-match").hidden = labels.some((label) => !label.hidden);
  }

  $("filter").oninput = filter;
  $("request").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  $("random").onclick = () => {
    fillRow(chosen);
    fillRoutes(chosen);
    send();
  };
  $("copy").onclick = () => {
    $("curl").select();
    // navigator.clipboard is missing where a server on another machine speaks plain HTTP.
    if (document.execCommand("copy")) $("copy").textContent = "Copied";
    $("copy").focus();
  };

  return (modules) => {
    const current = modules.find(({ name }) => name === chosen?.name) ?? modules[0];
    const entries = modules.map((module) => {
      const radio = html("input", { type: "radio", name: "module" });
      radio.checked = module === current;
      radio.onchange = () => choose(module);
      return html("label", {}, radio, html("strong", {}, module.name), html("small", {}, describeModule(module)));
    });
    $("list").replaceChildren(...entries);
    filter();
    const bytes = modules.reduce((sum, module) => sum + module.bytes, 0);
    $("totals").textContent = current ? `${modules.length} resident, ${formatBytes(bytes)}` : "None is resident.";
    $("workbench").hidden = !current;
    $("modules").hidden = false;
    if (current) choose(current);
  };
}

function describeModule(module) {
  const { variant, d_model, d_ff, d_out, experts, expert_ids, limit } = module;
  const held = experts && (expert_ids.length < experts ? `${expert_ids.length} of ${experts}` : experts);
  const facts = [held && `${held} experts`, variant, limit && `limit ${limit}`, `${d_model} → ${d_ff} → ${d_out}`];
  return [...facts, module.format, formatBytes(module.bytes)].filter(Boolean).join(" · ");
}

function describeHidden(hidden) {
  const largest = hidden.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const dead = hidden.filter((value) => value === 0).length;
  const faint = hidden.filter((value) => value !== 0 && Math.abs(value) < FAINT * largest).length;
  const share = `${format((100 * dead) / hidden.length, 3)}%`;
  const note = `Of ${hidden.length} units, exactly zero: ${dead}; under ${100 * FAINT}% of the largest: ${faint} more.`;
  return ["Hidden activations: ", html("strong", {}, `${share} dead`), html("div", { class: "quiet" }, note)];
}

// Numbers as they are pasted from JSON, a spreadsheet or this page, or as torch and NumPy print them.
function parseNumbers(text) {
  if (/\.\.\.|…/.test(text)) throw new Error("“...” stands for numbers that were left out. Print .tolist().");
  const bare = text
    .replace(/^\s*\{\s*"x"\s*:(.*)\}\s*$/s, "$1") // a request's body
    .replaceAll("−", "-")
    .replaceAll(/,\s*\w+=(\(.*?\)|[^,)]*)/g, "") // such as dtype=float32, or shape=(1, 4)
    .replaceAll(/\b(\w+\.)?(tensor|array|float\d+|int\d+)\(/gi, "(");
  const words = bare.match(/[^\s,;[\]()]+/g) ?? [];
  const wrong = words.find((word) => !Number.isFinite(Number(word)));
  if (wrong) throw new Error(`“${wrong.slice(0, 40)}” is not a finite number.`);
  if (/\].*\[/s.test(bare)) throw new Error("That is more than one row. Send one row at a time.");
  return words.map(Number);
}

// Standard normal, as an FFN's input roughly is after its norm.
function fillRow({ d_model }) {
  const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
  $("x").value = Array.from({ length: d_model }, () => normal().toFixed(2)).join(", ");
}

// As a router does: a random score for each expert that the server holds, and the top k of those, summing to 1.
function fillRoutes({ expert_ids, top_k }) {
  const scored = (expert_ids ?? []).map((id) => ({ id, score: Math.random() }));
  const top = scored.sort((a, b) => b.score - a.score).slice(0, top_k ?? USUAL_TOP_K);
  const total = top.reduce((sum, { score }) => sum + score, 0);
  $("expert-ids").value = top.map(({ id }) => id).join(", ");
  $("expert-weights").value = top.map(({ score }) => (score / total).toFixed(3)).join(", ");
}

function formatBytes(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes) / 10));
  return `${format(bytes / 1024 ** power, 3)}\u00a0${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
