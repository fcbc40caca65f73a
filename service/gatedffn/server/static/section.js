// What the page's two sections share: loading from the server, and outliving a reload.

const BUSY_DELAY_MS = 400;

// Makes `update()`, which runs `show(await load())`. If the load fails, `show` gets nothing and the section says why.
// There is one load at a time, so a dragged slider neither floods the server nor ends on a stale response.
export function updater(section, load, show) {
  let [running, wanted] = [false, false];
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    while (wanted) {
      wanted = false;
      const timer = setTimeout(() => (section.ariaBusy = true), BUSY_DELAY_MS);
      const [outcome] = await Promise.allSettled([load()]);
      clearTimeout(timer);
      section.querySelector(".error").textContent = outcome.reason?.message ?? "";
      show(outcome.value);
    }
    running = section.ariaBusy = false;
  };
}

// What `read()` gave when this tab was last reloaded, or null.
export function remember(section, read) {
  addEventListener("pagehide", () => sessionStorage.setItem(section.id, JSON.stringify(read())));
  return JSON.parse(sessionStorage.getItem(section.id));
}
