// The open plant: its name, tag and photos, its answer, and the name that a person gives it.
import {badge, byId, counted, element, isNew, tell} from "./dom.js";
import {cardOf, change, photoBlob} from "./store.js";
import {answerOf, failureOf, namedPhotos, needsSaving, server} from "./sync.js";

const SVG = "http://www.w3.org/2000/svg";
let drawing = 0;

export function titleOf(plant) {
  return plant.name.trim() || `Plant ${plant.number}`;
}

export function showPlant(plant) {
  const answer = answerOf(plant), edit = values => change(plant.number, stored => Object.assign(stored, values));
  const classes = server.model?.classes ?? [];
  if (isNew("open", plant.number) || document.activeElement !== byId("name")) byId("name").value = plant.name;
  byId("name").placeholder = `Plant ${plant.number}`;
  byId("name").oninput = event => edit({name: event.target.value});
  if (isNew("tags", server.model?.digest, plant.number, plant.tag)) {
    const tags = [...new Set([...classes, plant.tag])].filter(Boolean); // An earlier model's tag stays.
    byId("tag").replaceChildren(new Option("None", ""), ...tags.map(tag => new Option(tag, tag)));
    byId("tag").value = plant.tag;
  }
  byId("tag").onchange = event => edit({tag: event.target.value});
  showNaming(plant, answer, edit);
  if (isNew("card", plant.number, plant.photos, answer, failureOf(plant), server.trouble)) showCard(plant, answer, edit);
}

async function showCard(plant, answer, edit) {
  const turn = ++drawing, card = await cardOf(plant);
  const photos = await Promise.all(plant.photos.map((photo, place) => photoElement(plant, photo, place, card?.photos[photo.id])));
  if (turn !== drawing) return;
  byId("photos").replaceChildren(...photos);
  byId("photos").classList.toggle("several", photos.length > 1);
  byId("hint").hidden = !byId("photos").querySelector("polygon");

  // The server has escaped every name in its HTML.
  const message = byId("message");
  message.innerHTML = answer ? card.message : "";
  byId("comparison").innerHTML = answer ? card.comparison : "";
  if (answer) message.prepend(badge(answer.row.verdict));
  if (failureOf(plant)) {
    const retry = element("button", {className: "link", onclick: () => edit({failure: null})}, "Try again");
    message.append(element("p", {className: "warning"}, failureOf(plant), " ", retry));
  } else if (!answer) {
    const waiting = server.trouble ? "Waiting for the server." : "Looking at the leaves…";
    const advice = "Lay the leaves of one plant apart on a plain sheet, and photograph them from above.";
    message.append(element("p", {className: "quiet"}, photos.length ? waiting : advice));
  }
}

// `seen` is what the server made of the photo, if it has been sent.
async function photoElement(plant, photo, place, seen) {
  const frame = element("div", {className: "photo"});
  if (!seen) {
    const src = URL.createObjectURL(await photoBlob(plant, photo)), release = () => URL.revokeObjectURL(src);
    frame.append(element("img", {src, alt: photo.name, onload: release, onerror: release}));
  } else if (seen.picture) {
    frame.append(element("img", {src: seen.picture, alt: photo.name}), outlines(plant, photo, seen));
  }
  const remove = async () => {
    await change(plant.number, stored => stored.photos = stored.photos.filter(each => each.id !== photo.id));
    tell("The photo was removed.", () => change(plant.number, stored => stored.photos.splice(place, 0, photo)));
  };
  const fault = seen?.fault ? [element("p", {className: "warning"}, `Not used: ${seen.fault}.`)] : [];
  const button = element("button", {className: "link", ariaLabel: `Remove photo ${place + 1}`, onclick: remove}, "Remove");
  return element("div", {}, frame, ...fault, element("small", {className: "quiet"}, photo.name, " ", button));
}

function svgElement(tag, attributes) {
  const made = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function outlines(plant, photo, seen) {
  const svg = svgElement("svg", {viewBox: "0 0 1 1", preserveAspectRatio: "none"});
  seen.outlines.forEach((points, leaf) => {
    const isOut = photo.leftOut.includes(leaf);
    const role = {role: "button", tabindex: 0, "aria-label": `Leave out leaf ${leaf + 1}`, "aria-pressed": isOut};
    const polygon = svg.appendChild(svgElement("polygon", {points: points.join(" "), ...role}));
    polygon.onclick = () => change(plant.number, stored => {
      const own = stored.photos.find(each => each.id === photo.id);
      own.leftOut = own.leftOut.filter(each => each !== leaf).concat(isOut ? [] : [leaf]);
    });
    polygon.onkeydown = event => event.key === "Enter" && polygon.onclick();
  });
  return svg;
}

// No button is chosen for her, and a tag is not taken on trust: only a tap or a typed name makes a label.
function showNaming(plant, answer, edit) {
  const model = server.model, unnamed = plant.photos.length - namedPhotos(plant).length;
  const give = lineage => change(plant.number, stored => Object.assign(stored, {lineage, named: stored.photos.map(photo => photo.id)}));
  byId("naming").hidden = !model?.saves || !unnamed;
  byId("named").hidden = !plant.lineage;
  const state = needsSaving(plant) || !plant.saved ? "It is not saved yet." : "It is saved.";
  const later = unnamed ? ` Name it again to save ${counted(unnamed, "photo")} that you added since.` : "";
  byId("named").firstElementChild.textContent = plant.lineage ? `You named it ${plant.lineage.at(-1)}. ${state}${later}` : "";
  byId("named").lastElementChild.onclick = () => edit({lineage: null});
  if (!model?.saves) return;
  if (isNew("classes", model.digest)) byId("classes").replaceChildren(...model.classes.map(name => new Option(name, name)));
  const names = (answer?.names ?? [plant.tag]).filter(name => model.classes.includes(name));
  if (isNew("names", plant.number, names)) {
    const choice = name => element("button", {className: "button plain", onclick: () => give([name])}, `It is ${name}`);
    byId("names").replaceChildren(...names.map(choice));
  }
  if (isNew("other", plant.number, plant.lineage, plant.named)) {
    byId("label").value = "";
    byId("ranks").replaceChildren();
  }
  byId("label").oninput = () => byId("ranks").replaceChildren();
  byId("other").onsubmit = event => {
    event.preventDefault();
    const lineage = typedLineage(model);
    if (lineage) give(lineage);
  };
}

// A name that the model lacks may be a typing mistake, so it takes a second tap, and its coarser ranks.
function typedLineage(model) {
  const loose = name => name.normalize().replace(/[_\s]+/g, " ").trim().toLowerCase();
  const typed = byId("label").value.trim(), ranks = byId("ranks");
  const known = model.classes.find(name => name === typed) ?? model.classes.find(name => loose(name) === loose(typed));
  if (known) return [known];
  if (ranks.children.length) return [...ranks.querySelectorAll("input")].map(input => input.value).concat(typed);
  const inputs = model.ranks.slice(0, -1).map(rank => element("input", {placeholder: rank, ariaLabel: rank, required: true}));
  const text = `The model has no class ${typed}. Correct the spelling, or save again to make it a new class.`;
  ranks.append(element("span", {className: "warning"}, text), ...inputs);
  return null;
}
