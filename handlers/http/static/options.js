// The form: which options a model has, and what the user chose.

const $ = (id) => document.getElementById(id);
const fields = $("request").elements;

// The style sheet hides what is disabled.
export function offerOptions(model) {
  for (const side of ["width", "height"]) {
    const { min, max } = model[side];
    Object.assign(fields[side], { min, max, placeholder: model[side].default, title: `${min} to ${max}` });
  }
  for (const name of ["num_inference_steps", "guidance_scale"]) fields[name].placeholder = model.defaults[name];
  const schedulers = model.schedulers.map((name) => new Option(name));
  fields.scheduler.replaceChildren(new Option("The model's own", ""), ...schedulers);
  $("loras").replaceChildren(...model.loras.map(loraField));
  $("loras").disabled = !model.loras.length;
  for (const task of ["img2img", "inpaint"]) $(task).disabled = !model.tasks.includes(task);
  $("controlnet").disabled = !model.controlnets;
  showFiles();
}

function loraField(name) {
  const [label, input] = ["label", "input"].map((tag) => document.createElement(tag));
  Object.assign(input, { type: "number", step: "any", placeholder: "off" });
  input.dataset.lora = name;
  label.append(`LoRA ${name}`, input);
  return label;
}

function showFiles() {
  for (const box of document.querySelectorAll(".file")) {
    const [file] = box.querySelector("input").files;
    const thumbnail = box.querySelector("img");
    URL.revokeObjectURL(thumbnail.src);
    if (file) thumbnail.src = URL.createObjectURL(file);
    box.querySelector("button").hidden = !file;
  }
  $("with-image").disabled = !fields.image.value;
  $("with-control").disabled = !fields.control_image.value;
}

export function startFrom(file) {
  const transfer = new DataTransfer();
  transfer.items.add(file);
  fields.image.files = transfer.files;
  showFiles();
  fields.strength.focus();
}

function valueOf(field) {
  if (field.type === "number") return field.valueAsNumber;
  if (field.type !== "file") return field.value;
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`Cannot read ${field.files[0].name}. Choose it again.`));
    reader.readAsDataURL(field.files[0]);
  });
}

export async function chosenOptions() {
  const options = {};
  for (const field of $("request").querySelectorAll("[name]:enabled")) {
    if (field.value) options[field.name] = await valueOf(field);
  }
  for (const field of $("loras").elements) {
    if (field.value) options.loras = { ...options.loras, [field.dataset.lora]: field.valueAsNumber };
  }
  return options;
}

for (const box of document.querySelectorAll(".file")) {
  const input = box.querySelector("input");
  input.onchange = showFiles;
  box.querySelector("button").onclick = () => {
    input.value = "";
    showFiles();
    input.focus();
  };
}
