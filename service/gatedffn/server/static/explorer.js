// Watches the server: shows its state, asks for its key, and fills the sections whenever it comes back or changes.
import { activationsSection } from "./activations.js";
import { Api } from "./api.js";
import { $ } from "./dom.js";
import { modulesSection } from "./modules.js";

const POLL_MS = 2000;
const POLL_TIMEOUT_MS = 3000;

const api = new Api();
let sections;
let listed; // the modules that the page shows, as JSON; null while the server is away

async function poll() {
  const get = (path) => api.call(path, null, POLL_TIMEOUT_MS);
  const { device, backend, version } = await get("health");
  const { modules } = await get("modules");
  $("unlock").hidden = true;
  showStatus("ready", `v${version} · device ${device} · back end ${backend}`);
  if (listed === JSON.stringify(modules)) return;
  sections ??= [activationsSection(api, (await get("activations")).activations), modulesSection(api)];
  for (const refresh of sections) refresh(modules);
  listed = JSON.stringify(modules);
}

function showStatus(state, text) {
  $("status").className = state;
  if ($("status").textContent !== text) $("status").textContent = text; // or a screen reader would repeat it
}

function askForKey() {
  showStatus("waiting", "Locked");
  $("unlock").hidden = false;
  $("unlock-error").textContent = api.key && "That is not this server's key.";
  $("key").select();
  return new Promise((resolve) => {
    $("unlock").onsubmit = (event) => {
      event.preventDefault();
      resolve($("key").value.trim());
    };
  });
}

for (;;) {
  try {
    await poll();
  } catch (error) {
    listed = null;
    if (error.status === 401) {
      api.key = await askForKey();
      continue;
    }
    if (error.status === 503) showStatus("waiting", `Waiting: ${error.message}`);
    else showStatus("failed", `Failed: ${error.message}`);
  }
  await new Promise((resume) => setTimeout(resume, POLL_MS));
}
