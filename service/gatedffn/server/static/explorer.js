// Waits until the server is ready, asks for its key if it has one, and then shows the two sections.
import { showActivations } from "./activations.js";
import { Api } from "./api.js";
import { $ } from "./dom.js";
import { showModules } from "./modules.js";

const RETRY_MS = 1000;

async function connect() {
  for (let key; ; ) {
    const api = new Api(key);
    try {
      const { device, backend, version } = await api.call("health");
      showStatus("ready", `v${version} · device ${device} · back end ${backend}`);
      return { api, ...(await api.call("activations")), ...(await api.call("modules")) };
    } catch (error) {
      if (error.status === 401) {
        key = await askForKey(key ? "That is not this server's key." : "");
      } else {
        showStatus("waiting", `Waiting: ${error.message}`);
        await new Promise((resume) => setTimeout(resume, RETRY_MS));
      }
    }
  }
}

function showStatus(state, text) {
  $("status").className = state;
  $("status").textContent = text;
}

function askForKey(complaint) {
  $("unlock").hidden = false;
  $("unlock-error").textContent = complaint;
  $("key").select();
  return new Promise((resolve) => {
    $("unlock").onsubmit = (event) => {
      event.preventDefault();
      resolve($("key").value.trim());
    };
  });
}

const { api, activations, modules } = await connect();
$("unlock").hidden = true;
showActivations(api, activations);
showModules(api, modules);
