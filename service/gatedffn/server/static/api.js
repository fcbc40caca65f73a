// The public HTTP API. Paths are relative, so the page also works behind a proxy's prefix.

export class Api {
  #key;

  constructor(key) {
    this.#key = key;
  }

  // GET, or with a body POST. A refusal is thrown, with the server's own words.
  async call(path, body) {
    const headers = new Headers(this.#key ? { Authorization: `Bearer ${this.#key}` } : {});
    const post = body && { method: "POST", body: JSON.stringify(body) };
    const response = await fetch(path, { headers, ...post }).catch(() => {
      throw new Error("the server does not answer");
    });
    if (response.ok) return response.json();
    const { detail } = await response.json().catch(() => ({})); // a proxy's error is not JSON
    throw Object.assign(new Error(detail ?? `the answer was ${response.status}`), { status: response.status });
  }

  // The same POST for a shell. It names the key's variable, so that it is safe to share.
  curl(path, body) {
    const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
    const key = this.#key ? ['-H "Authorization: Bearer $GATEDFFN_API_KEY"'] : [];
    const url = new URL(path, location).href;
    return [`curl ${quote(url)}`, ...key, `-d ${quote(JSON.stringify(body))}`].join(" \\\n  ");
  }
}

// Makes `update()`, which runs `show(await load())`. If the load fails, `show` gets nothing and `errorLine` says why.
// There is one load at a time, so a dragged slider neither floods the server nor ends on a stale answer.
export function updater(load, show, errorLine) {
  let [running, wanted] = [false, false];
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    while (wanted) {
      wanted = false;
      const [outcome] = await Promise.allSettled([load()]);
      errorLine.textContent = outcome.reason?.message ?? "";
      show(outcome.value);
    }
    running = false;
  };
}
