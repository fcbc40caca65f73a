// The public HTTP API. Paths are relative, so the page also works behind a proxy's prefix.

const TIMEOUT_MS = 15_000;

export class Api {
  key = "";

  // GET, or with a body POST. An error is thrown with its status, in the server's own words.
  async call(path, body, timeout = TIMEOUT_MS) {
    const headers = this.key ? { Authorization: `Bearer ${this.key}` } : {};
    const post = body && { method: "POST", body: JSON.stringify(body) };
    const unreachable = () => Promise.reject(new Error("the server does not respond"));
    const response = await fetch(path, { headers, signal: AbortSignal.timeout(timeout), ...post }).catch(unreachable);
    if (response.ok) return response.json().catch(unreachable);
    const { detail } = await response.json().catch(() => ({})); // a proxy's error is not JSON
    throw Object.assign(new Error(detail ?? `the response was ${response.status}`), { status: response.status });
  }

  // The same POST for a shell. It names the key's variable, so that it is safe to share.
  // The body goes on standard input in short lines, because an argument and a terminal's line have limits.
  curl(path, body) {
    const url = new URL(path, location).href.replaceAll("'", "%27");
    const key = this.key ? ' -H "Authorization: Bearer $GATEDFFN_API_KEY"' : "";
    const lines = JSON.stringify(body).replaceAll(/.{60}[^,]*,/g, "$&\n");
    return `curl '${url}'${key} -d @- <<'END'\n${lines}\nEND\n`;
  }
}
