// The day's list, its table, and adding and removing plants.
import {badge, byId, counted, element, isNew, tell} from "./dom.js";
import {showPlant, titleOf} from "./plant.js";
import {addPhoto, addPlant, change, changes, forget, load, plants} from "./store.js";
import {answerOf, failureOf, keepSending, namedPhotos, needsAnswer, needsSaving, request, server} from "./sync.js";

const limits = document.querySelector("header").dataset;
let openNumber = Number(localStorage.open);
let awaitsFolder = false; // Whether to open the most doubtful plant once all have their answers.

const isBlank = plant => !plant.photos.length && !plant.name && !plant.tag;
const listed = () => [...plants.values()].filter(plant => !plant.removed && !isBlank(plant));
const verdictOf = plant => answerOf(plant)?.row.verdict ?? "unanswered";

function isOfAnotherModel(plant) {
  return Boolean(server.model && answerOf(plant)) && answerOf(plant).model !== server.model.digest;
}

// The plants that have an answer and no name from a person, the least confident first.
function doubtful() {
  const unnamed = listed().filter(plant => answerOf(plant)?.row.label && !plant.lineage);
  return unnamed.sort((first, second) => first.answer.row.confidence - second.answer.row.confidence);
}

function openPlant(number) {
  localStorage.open = openNumber = number;
  awaitsFolder = false;
  tell();
  show();
  scrollTo(0, 0);
}

async function openNewPlant() {
  const last = [...plants.values()].at(-1);
  openPlant(last && isBlank(last) && !last.removed && !last.lineage ? last.number : await addPlant());
}

function show() {
  const plant = plants.get(openNumber), all = listed();
  byId("plant").hidden = !plant || Boolean(plant.removed);
  if (plant) showPlant(plant);
  showList(all);
  Object.assign(byId("connection"), {hidden: !server.trouble, textContent: server.trouble});
  if (server.model) showModel(server.model, all.filter(isOfAnotherModel));

  // After one that she cannot name comes the next in doubt, and not the same again.
  const inDoubt = doubtful(), next = inDoubt[inDoubt.indexOf(plant) + 1];
  byId("next").hidden = !next || byId("order").value !== "doubtful";
  byId("next").onclick = () => openPlant(next.number);
  if (awaitsFolder && next && all.every(each => !needsAnswer(each) || failureOf(each))) {
    awaitsFolder = false;
    if (!plant || isBlank(plant)) openPlant(inDoubt[0].number);
  }
}

function showModel(model, earlier) {
  document.querySelector("h1").textContent = model.name;
  const kept = model.saves ? "The server saves the plants that you name, and no others." : "The server keeps none of your photos.";
  const notes = [`This model knows ${model.classes.length} classes. ${kept}`, ...model.notes];
  byId("about").replaceChildren(...notes.map(note => element("p", {}, note)));
  byId("changed").hidden = !earlier.length;
  byId("changed").firstElementChild.textContent = `The model has changed since it answered ${counted(earlier.length, "plant")}.`;
  byId("changed").lastElementChild.onclick = () => earlier.forEach(plant => change(plant.number, stored => stored.answer = null));
}

function remarkOn(plant) {
  const row = answerOf(plant)?.row, remarks = [];
  if (plant.tag) remarks.push(`tagged ${plant.tag}`);
  if (plant.lineage) remarks.push(`you named it ${plant.lineage.at(-1)}`);
  else if (row?.verdict === "identified") remarks.push(row.label);
  else if (row?.label && !["agrees", "unknown"].includes(row.verdict)) remarks.push(`most like ${row.label}`);
  if (!plant.photos.length) remarks.push("no photo yet");
  if (needsSaving(plant)) remarks.push("not saved yet");
  if (plant.lineage && namedPhotos(plant).length < plant.photos.length) remarks.push("has a photo to name");
  if (failureOf(plant)) remarks.push("refused by the server");
  if (isOfAnotherModel(plant)) remarks.push("earlier model");
  return remarks.join(" · ");
}

function showList(all) {
  const unanswered = all.filter(plant => !answerOf(plant)).length;
  byId("count").textContent = counted(all.length, "plant") + (unanswered ? `, ${unanswered} unanswered` : "");
  byId("downloads").hidden = byId("order").hidden = !all.length;
  const ordered = byId("order").value === "doubtful" ? [...new Set([...doubtful(), ...all])] : [...all].reverse();
  const items = ordered.map(plant => [plant.number, titleOf(plant), verdictOf(plant), remarkOn(plant)]);
  if (!isNew("list", items, openNumber)) return;
  byId("list").replaceChildren(...items.map(([number, title, verdict, remark]) => {
    const parts = [element("strong", {}, title), badge(verdict), element("small", {className: "quiet"}, remark)];
    return element("li", {}, element("button", {ariaCurrent: String(number === openNumber), onclick: () => openPlant(number)}, ...parts));
  }));
}

function tableRow(plant) {
  const {verdict, label, confidence, ...rest} = answerOf(plant)?.row ?? {};
  return {
    verdict: verdictOf(plant),
    plant: titleOf(plant),
    tag: plant.tag,
    label: label ?? null,
    confidence: confidence ?? null,
    your_name: plant.lineage?.at(-1) ?? "",
    answer: plant.photos.length ? failureOf(plant) || "It has not been sent yet." : "It has no photo.",
    time: plant.time ? new Date(plant.time).toLocaleString("sv") : "", // Swedish writes 2031-05-24 09:30:00.
    photos: plant.photos.length,
    path: plant.photos.map(photo => photo.name).join(" | "),
    ...rest,
  };
}

async function download(format) {
  const body = JSON.stringify(listed().map(tableRow)), headers = {"Content-Type": "application/json"};
  const href = URL.createObjectURL(await request(`table.${format}`, {method: "POST", body, headers}));
  element("a", {href, download: `plants-${new Date().toLocaleDateString("sv")}.${format}`}).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Gives each file to `add`, and names those that could not be taken. One bad file does not stop the rest.
async function addEach(files, add) {
  const refusals = [];
  tell();
  for (const file of files) await add(file).catch(error => refusals.push(`${file.name} was not added. ${error.message}`));
  if (refusals.length) tell(refusals[0] + (refusals.length > 1 ? ` Nor were ${refusals.length - 1} more.` : ""));
}

function checkLimits(photos) {
  if (photos.length > limits.mostPhotos) throw new Error(`A plant may have ${limits.mostPhotos} photos.`);
  if (photos.reduce((sum, photo) => sum + photo.size, 0) > limits.mostBytes) {
    throw new Error(`A plant's photos have a limit of ${limits.mostBytes / 1e6} MB.`);
  }
}

async function addToOpenPlant(files) {
  if (byId("plant").hidden) await openNewPlant();
  const number = openNumber;
  await addEach(files, async file => {
    checkLimits([...plants.get(number).photos, file]);
    await addPhoto(number, file);
  });
}

async function addAsPlants(files) {
  localStorage.order = byId("order").value = "doubtful";
  await openNewPlant();
  await addEach(files, async file => {
    checkLimits([file]);
    const isTaken = listed().some(plant => plant.name === file.name); // A phone calls every photo image.jpg.
    await addPlant(file.webkitRelativePath || (isTaken ? "" : file.name), file);
  });
  awaitsFolder = true;
  show();
}

// A folder that is opened again adds only what is new in it.
async function addFolder(files) {
  const isPhoto = file => limits.suffixes.split(" ").some(suffix => file.name.toLowerCase().endsWith(suffix));
  const known = new Set(listed().map(plant => `${plant.photos[0]?.size} ${plant.name}`));
  const photos = files.filter(file => isPhoto(file) && !file.webkitRelativePath.includes("/."));
  const added = photos.filter(file => !known.has(`${file.size} ${file.webkitRelativePath}`));
  if (!added.length) return tell("That folder has no new photos.");
  await addAsPlants(added.sort((first, second) => first.webkitRelativePath.localeCompare(second.webkitRelativePath)));
}

async function removeOpenPlant() {
  const plant = plants.get(openNumber);
  await change(plant.number, stored => stored.removed = true);
  await openNewPlant();
  tell(`${titleOf(plant)} was removed.`, async () => openPlant(await change(plant.number, stored => stored.removed = false)));
}

async function clearList() {
  if (!confirm("Clear the list? Download its table first. Saved plants stay saved, and those that are not sent yet stay here.")) return;
  for (const plant of [...plants.values()]) if (!needsAnswer(plant) && !needsSaving(plant)) await forget(plant.number);
  await openNewPlant();
}

function onFiles(id, take) {
  byId(id).onchange = event => {
    const files = [...event.target.files];
    event.target.value = ""; // So that the same photo can be chosen again.
    if (files.length) take(files);
  };
}

addEventListener("unhandledrejection", event => tell(event.reason.message));
load().then(async () => {
  onFiles("take", addToOpenPlant);
  onFiles("choose", addToOpenPlant);
  onFiles("many", addAsPlants);
  onFiles("folder", addFolder);
  byId("new").onclick = openNewPlant;
  byId("remove").onclick = removeOpenPlant;
  byId("clear").onclick = clearList;
  byId("order").value = localStorage.order ?? "newest";
  byId("order").onchange = event => (localStorage.order = event.target.value, show());
  for (const button of document.querySelectorAll("[data-format]")) button.onclick = () => download(button.dataset.format);
  addEventListener("dragover", event => event.preventDefault());
  addEventListener("drop", event => {
    event.preventDefault();
    const files = [...event.dataTransfer.files];
    if (files.length) (byId("day").contains(event.target) ? addAsPlants : addToOpenPlant)(files);
  });
  document.onvisibilitychange = () => document.hidden || load().then(show);
  changes.addEventListener("change", show);
  if (plants.has(openNumber) && !plants.get(openNumber).removed) show();
  else await openNewPlant();
  keepSending(() => openNumber);
  document.querySelector("main").hidden = false;
});
