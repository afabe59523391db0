// Connecting, generating and showing pictures. Text from the user or the server is never parsed as HTML.

import { KeyError, hasKey, listModels, predict, setKey } from "./api.js";
import { chosenOptions, offerOptions, startFrom } from "./options.js";

const $ = (id) => document.getElementById(id);
const fields = $("request").elements;
let models = [];
let running = null; // The AbortController of the request in flight.

function showError(error) {
  const isNetwork = error instanceof TypeError; // As fetch reports it.
  $("error").textContent = isNetwork ? `Cannot reach the server (${error.message}). Is it running?` : error.message;
  if (error instanceof KeyError) {
    if (!hasKey()) $("error").textContent = "";
    $("request").hidden = true;
    $("login").hidden = false;
    $("key").select();
  }
  $("error").scrollIntoView({ block: "nearest" });
}

async function connect() {
  if (location.hash.startsWith("#key=")) {
    setKey(decodeURIComponent(location.hash.slice("#key=".length)));
    history.replaceState(null, "", location.pathname);
  }
  models = await listModels();
  if (!models.length) throw new Error("The server is still loading its models. Reload this page in a moment.");
  $("model").replaceChildren(...models.map(({ name }) => new Option(name)));
  chooseModel();
  $("error").textContent = "";
  $("login").hidden = true;
  $("model-field").hidden = $("request").hidden = false;
  fields.prompt.focus();
}

function chooseModel() {
  const model = models[$("model").selectedIndex];
  offerOptions(model);
  $("reuse-picture").hidden = !model.tasks.includes("img2img");
}

function showProgress({ step, steps, preview }) {
  $("progress").value = step / steps;
  $("status").textContent = `Step ${step} of ${steps}`;
  if (preview) {
    Object.assign($("picture"), { src: `data:image/jpeg;base64,${preview}`, alt: "A preview", hidden: false });
  }
}

// Shows a finished picture, and keeps a button that shows it again.
function addPicture(result, options, seconds) {
  const [seed] = result.seeds;
  const format = options.output_format;
  const bytes = Uint8Array.from(atob(result.images[0]), (letter) => letter.charCodeAt(0));
  const file = new File([bytes], `image-${seed}.${format}`, { type: `image/${format}` });
  const image = { src: URL.createObjectURL(file), alt: options.prompt };
  const flagged = result.flagged[0] ? ["The safety checker flagged this picture, so it is black."] : [];

  const button = Object.assign(document.createElement("button"), { type: "button", title: options.prompt });
  button.append(Object.assign(new Image(), image));
  button.onclick = () => {
    Object.assign($("picture"), image, { hidden: false });
    Object.assign($("download"), { href: image.src, download: file.name });
    $("status").textContent = `${seconds.toFixed(2)} s · seed ${seed}`;
    $("warnings").textContent = [...flagged, ...result.warnings].join("\n");
    $("reuse-picture").onclick = () => startFrom(file);
    $("reuse-seed").onclick = () => {
      fields.seed.value = seed;
      fields.seed.focus();
    };
    $("actions").hidden = false;
  };
  $("history").prepend(button);
  button.click();
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement === $("cancel")) $("generate").focus(); // A disabled button would lose the focus.
  $("generate").ariaDisabled = $("status").ariaBusy = Boolean(running);
  $("cancel").disabled = $("progress").hidden = !running;
  $("progress").removeAttribute("value");
}

async function generate() {
  setRunning(new AbortController());
  $("error").textContent = $("warnings").textContent = "";
  $("status").textContent = "Waiting for the server";
  $("actions").hidden = true;
  $("stage").scrollIntoView({ block: "nearest" });
  try {
    const options = await chosenOptions();
    const start = performance.now();
    const result = await predict($("model").value, options, running.signal, showProgress);
    addPicture(result, options, (performance.now() - start) / 1000);
  } catch (error) {
    $("picture").hidden = true;
    $("status").textContent = running.signal.aborted ? "Cancelled" : "Failed";
    if (!running.signal.aborted) showError(error);
  } finally {
    setRunning(null);
  }
}

$("model").onchange = chooseModel;
$("cancel").onclick = () => running.abort();
$("request").onsubmit = (event) => {
  event.preventDefault();
  if (!running) generate();
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  connect().catch(showError);
};
fields.prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("request").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
window.onhashchange = () => connect().catch(showError); // A new link, pasted into this tab.
connect().catch(showError);
