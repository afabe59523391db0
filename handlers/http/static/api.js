// The server's HTTP API. Paths are relative, so that the page also works under a proxy's prefix.

// The key lasts as long as the tab.
export function setKey(key) {
  sessionStorage.setItem("key", key);
}

export function hasKey() {
  return Boolean(sessionStorage.getItem("key"));
}

export class KeyError extends Error {}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem("key")}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error may not be JSON.
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw response.status === 401 ? new KeyError(message) : new Error(message);
}

async function* jsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = chunk.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

export async function listModels() {
  return (await (await call("models")).json()).models;
}

// Aborting the signal closes the connection, which cancels the request.
export async function predict(model, options, signal, onProgress) {
  const body = JSON.stringify({ ...options, stream: true, previews: true });
  const response = await call(`predictions/${encodeURIComponent(model)}`, { method: "POST", body, signal });
  for await (const line of jsonLines(response)) {
    if (line.error) throw new Error(line.error.message);
    if (line.images) return line;
    onProgress(line);
  }
  throw new Error("The server closed the connection before the picture was finished. Try again.");
}
