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
  $("controlnets").replaceChildren(...Array.from({ length: model.controlnets }, controlnetFields));
  $("ip-adapter").disabled = !model.ip_adapter;
  showFiles();
}

function loraField(name) {
  const [label, input] = ["label", "input"].map((tag) => document.createElement(tag));
  Object.assign(input, { type: "number", step: "any", placeholder: "off" });
  input.dataset.lora = name;
  label.append(`LoRA ${name}`, input);
  return label;
}

function controlnetFields(_, index) {
  const group = $("controlnet").content.cloneNode(true);
  if (index) group.querySelector("span").append(` ${index + 1}`);
  return group;
}

function showFiles() {
  for (const box of document.querySelectorAll(".file")) {
    const [file] = box.querySelector("input").files;
    const thumbnail = box.querySelector("img");
    URL.revokeObjectURL(thumbnail.src);
    if (file) thumbnail.src = URL.createObjectURL(file);
    box.querySelector("button").hidden = !file;
  }
  for (const group of document.querySelectorAll(".with-file")) {
    group.disabled = !group.previousElementSibling.querySelector("input").value;
  }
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
  const [pictures, scales] = ["file", "number"].map((type) => [...$("controlnets").querySelectorAll(`[type=${type}]`)]);
  if (pictures.some((field) => field.value)) {
    const images = await Promise.all(pictures.map((field) => (field.value ? valueOf(field) : null)));
    const lone = (values) => (values.length > 1 ? values : values[0]); // An older archive takes no lists.
    options.control_image = lone(images);
    options.controlnet_conditioning_scale = lone(scales.map((field) => field.valueAsNumber || 0));
  }
  return options;
}

$("options").onchange = ({ target }) => target.type === "file" && showFiles();
$("options").onclick = ({ target }) => {
  const input = target.closest(".file button")?.parentElement.querySelector("input");
  if (!input) return;
  input.value = "";
  showFiles();
  input.focus();
};
