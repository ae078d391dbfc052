// Sends photos to the server that gave this page, and shows its answers. Only this page remembers them.
"use strict";

const byId = id => document.getElementById(id);
const mostBytes = Number(byId("controls").dataset.mostBytes);
const plants = []; // Each has its `files`, its `tag`, its `element`, and the `rows` of its answer.
let queue = Promise.resolve(); // One upload at a time, so that the first answer comes soon on a slow network.
let isSaved = true;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), {className, textContent: text});
}

async function post(path, options) {
  let response;
  try {
    response = await fetch(path, {method: "POST", ...options});
  } catch {
    throw new Error("The server did not answer. Check that leafnet serve is still running, and try again.");
  }
  if (!response.ok) throw new Error(await response.text());
  return response;
}

async function ask(plant, files) {
  if (files.reduce((sum, file) => sum + file.size, 0) > mostBytes) {
    throw new Error(`This is more than the limit of ${mostBytes / 1e6} MB. Send fewer or smaller photos.`);
  }
  const body = new FormData();
  for (const file of files) body.append("photos", file, file.name);
  body.append("tag", plant.tag);
  body.append("plant", plants.indexOf(plant) + 1);
  return (await post("answer", {body})).json();
}

// Answers the plant again with more photos. If that fails, its earlier answer stays.
function addPhotos(plant, added) {
  const names = added.map(file => file.name).join(", ");
  const status = element("p", "quiet waiting", `Looking at ${names}…`);
  plant.element.append(status);
  queue = queue.then(async () => {
    try {
      const files = [...plant.files, ...added];
      const {html, rows} = await ask(plant, files);
      Object.assign(plant, {files, rows});
      plant.element.querySelector("article")?.remove();
      plant.element.insertAdjacentHTML("afterbegin", html); // The server has escaped every name in it.
      plant.element.querySelector("article").append(moreButton(plant));
      status.remove();
      isSaved = false;
      showCount();
    } catch (error) {
      Object.assign(status, {className: "warning", textContent: `${names}: ${error.message}`});
    }
  });
}

function moreButton(plant) {
  const input = Object.assign(document.createElement("input"), {type: "file", accept: "image/*", multiple: true});
  onFiles(input, files => addPhotos(plant, files));
  const label = element("label", "button plain", "Add a photo of this plant");
  label.append(input);
  return label;
}

function addPlants(files) {
  const groups = byId("together").checked ? [files] : files.map(file => [file]);
  const batch = element("div", "");
  byId("answers").prepend(batch);
  for (const group of groups) {
    const plant = {files: [], rows: [], tag: byId("tag").value, element: element("section", "plant")};
    plants.push(plant);
    batch.append(plant.element);
    addPhotos(plant, group);
  }
}

function onFiles(input, take) {
  input.addEventListener("change", () => {
    const files = [...input.files];
    input.value = ""; // So that the same photo can be chosen again.
    if (files.length) take(files);
  });
}

function showCount() {
  const count = plants.filter(plant => plant.rows.length).length;
  byId("count").textContent = count === 1 ? "1 answer." : `${count} answers.`;
  byId("downloads").hidden = false;
}

async function download(format) {
  byId("message").hidden = true;
  try {
    const body = JSON.stringify(plants.flatMap(plant => plant.rows));
    const response = await post(`table.${format}`, {body, headers: {"Content-Type": "application/json"}});
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), {href, download: `answers.${format}`}).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
    isSaved = true;
  } catch (error) {
    Object.assign(byId("message"), {hidden: false, textContent: error.message});
  }
}

onFiles(byId("choose"), addPlants);
onFiles(byId("take"), addPlants);
for (const button of document.querySelectorAll("[data-format]")) button.onclick = () => download(button.dataset.format);
addEventListener("dragover", event => event.preventDefault());
addEventListener("drop", event => {
  event.preventDefault();
  if (event.dataTransfer.files.length) addPlants([...event.dataTransfer.files]);
});
addEventListener("beforeunload", event => {
  if (!isSaved) event.preventDefault(); // The browser then asks before the answers are lost.
});
