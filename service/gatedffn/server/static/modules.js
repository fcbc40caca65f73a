// The resident modules, and one row's way through the chosen one.
import { updater } from "./api.js";
import { $, format, html } from "./dom.js";
import { Plot } from "./plot.js";

const FAINT = 0.01; // of the largest hidden activation
const SHOWN_OUTPUTS = 6;

export function showModules(api, modules) {
  const plot = new Plot($("hidden"));
  const send = updater(load, show, $("probe-error"));
  let chosen;

  async function load() {
    const path = `ffn?${new URLSearchParams({ module: chosen.name, hidden: true })}`;
    const body = { x: parseRow($("x").value) };
    return { ...(await api.call(path, body)), command: api.curl(path, body) };
  }

  function show(answer) {
    $("answer").hidden = !answer;
    if (!answer) return;
    const { hidden, y, command } = answer;
    plot.showBars(hidden);
    $("hidden-title").replaceChildren(...describeHidden(hidden));
    const rest = y.length > SHOWN_OUTPUTS ? [`… ${y.length - SHOWN_OUTPUTS} more`] : [];
    $("y").textContent = `[${[...y.slice(0, SHOWN_OUTPUTS).map((value) => format(value)), ...rest].join(", ")}]`;
    $("curl").value = command;
    $("copy").textContent = "Copy curl";
  }

  function choose(module) {
    if (module.d_model !== chosen?.d_model) $("x").value = randomRow(module.d_model);
    chosen = module;
    $("x-title").replaceChildren(`A row of ${module.d_model} numbers for `, html("strong", {}, module.name));
    send();
  }

  const entries = modules.map((module) => {
    const { name, variant, d_model, d_ff, d_out, dtype, bytes } = module;
    const radio = html("input", { type: "radio", name: "module" });
    radio.onchange = () => choose(module);
    const facts = `${variant} · ${d_model} → ${d_ff} → ${d_out} · ${dtype} · ${formatBytes(bytes)}`;
    return { name, radio, label: html("label", {}, radio, html("strong", {}, name), html("small", {}, facts)) };
  });
  for (const { label } of entries) $("list").append(label);

  $("filter").oninput = ({ target }) => {
    const wanted = target.value.trim().toLowerCase();
    for (const { name, label } of entries) label.hidden = !name.toLowerCase().includes(wanted);
  };
  $("probe").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  $("random").onclick = () => {
    $("x").value = randomRow(chosen.d_model);
    send();
  };
  $("copy").onclick = () => {
    $("curl").select();
    // navigator.clipboard is missing where a server on another machine speaks plain HTTP.
    if (document.execCommand("copy")) $("copy").textContent = "Copied";
    $("copy").focus();
  };

  const bytes = modules.reduce((sum, module) => sum + module.bytes, 0);
  $("totals").textContent = modules.length ? `${modules.length} resident, ${formatBytes(bytes)}` : "None is resident.";
  $("workbench").hidden = !modules.length;
  $("modules").hidden = false;
  entries[0]?.radio.click();
}

function describeHidden(hidden) {
  const largest = hidden.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const dead = hidden.filter((value) => value === 0).length;
  const faint = hidden.filter((value) => value !== 0 && Math.abs(value) < FAINT * largest).length;
  const share = `${format((100 * dead) / hidden.length, 3)}%`;
  const note = `For this row, ${dead} of ${hidden.length} units are exactly zero. Another ${faint} are under ${100 * FAINT}% of the largest.`;
  return ["Hidden activations: ", html("strong", {}, `${share} dead`), html("div", { class: "quiet" }, note)];
}

// Numbers as they are pasted from JSON, NumPy, a spreadsheet or this page.
function parseRow(text) {
  const words = text.replaceAll("−", "-").match(/[^\s,;[\]()]+/g) ?? [];
  const wrong = words.find((word) => !Number.isFinite(Number(word)));
  if (wrong) throw new Error(`“${wrong.slice(0, 40)}” is not a finite number.`);
  return words.map(Number);
}

// Standard normal, as a block's input roughly is after its norm.
function randomRow(length) {
  const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
  return Array.from({ length }, () => normal().toFixed(2)).join(", ");
}

function formatBytes(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes) / 10));
  return `${format(bytes / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
