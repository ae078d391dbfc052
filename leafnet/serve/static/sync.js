// Brings the server up to date with the plants. There is no queue to lose: what is still to send follows from each
// plant, by comparing what it is now with what was last answered and saved. Any request may safely be made twice.
import {change, changes, photoBlob, plants} from "./store.js";

const POLL_MS = 3000, UPLOAD_MS = 600_000;
const NO_ANSWER = "The server does not answer. You can go on: your photos are kept here, and sent when it is back.";

export const server = {model: null, trouble: ""};
let isSending = false;

// The server cannot be reached, or wants a new key. That is no plant's fault, so it is tried again later.
class Unreachable extends Error {}

export async function request(path, options = {}, milliseconds = UPLOAD_MS) {
  let response, body;
  try {
    response = await fetch(path, {...options, signal: AbortSignal.timeout(milliseconds)});
    body = await response.blob();
  } catch {
    throw new Unreachable(NO_ANSWER);
  }
  if (response.ok) return body;
  throw new (response.status === 403 ? Unreachable : Error)(await body.text());
}

async function requestJson(...values) {
  return JSON.parse(await (await request(...values)).text());
}

function question(plant) {
  return JSON.stringify([plant.photos, plant.tag]);
}

// A photo that is added after the name may be of the next plant, so it has no name until she gives that again.
export function namedPhotos(plant) {
  return plant.photos.filter(photo => plant.lineage && plant.named.includes(photo.id));
}

function toSave(plant) {
  const photos = namedPhotos(plant);
  return photos.length && !plant.removed ? JSON.stringify([photos, plant.name, plant.lineage]) : "";
}

// An answer counts only for the very photos, leaves and tag that it was given for.
export function answerOf(plant) {
  return plant.answer?.question === question(plant) ? plant.answer : null;
}

export function needsAnswer(plant) {
  return !plant.removed && plant.photos.length > 0 && !answerOf(plant);
}

export function needsSaving(plant) {
  return plant.saved !== toSave(plant);
}

function attempt(plant) {
  return question(plant) + toSave(plant);
}

// Why the server refused the plant as it is now. It is not sent again until it changes, or she asks.
export function failureOf(plant) {
  return plant.failure?.attempt === attempt(plant) ? plant.failure.message : "";
}

async function photosForm(plant, photos) {
  const body = new FormData();
  for (const photo of photos) {
    body.append("photos", await photoBlob(plant, photo), photo.name);
    body.append("left_out", photo.leftOut.join(" "));
  }
  return body;
}

async function ask(plant) {
  const body = await photosForm(plant, plant.photos);
  body.append("tag", plant.tag);
  const {model, row, names, photos, ...card} = await requestJson("answer", {method: "POST", body});
  card.photos = Object.fromEntries(plant.photos.map((photo, place) => [photo.id, photos[place]]));
  await change(plant.number, (stored, stores) => {
    if (question(stored) !== question(plant)) return;
    stored.answer = {question: question(plant), model, row, names};
    stores.cards.put(card, plant.number);
  });
}

async function save(plant) {
  // If the reply is lost, the folder may hold either version.
  await change(plant.number, stored => stored.saved = "unknown");
  if (toSave(plant)) {
    const body = await photosForm(plant, namedPhotos(plant));
    // Every browser has its own plant 1.
    body.append("plant", plant.name.trim() || `${plant.number}-${plant.key.slice(0, 6)}`);
    for (const name of plant.lineage) body.append("lineage", name);
    await request(`saved/${plant.key}`, {method: "PUT", body});
  } else {
    await request(`saved/${plant.key}`, {method: "DELETE"});
  }
  await change(plant.number, stored => stored.saved = toSave(plant));
}

function nextPlant(openNumber) {
  const isDue = plant => !failureOf(plant) && (needsAnswer(plant) || (server.model.saves && needsSaving(plant)));
  const due = [...plants.values()].filter(isDue);
  return due.find(plant => plant.number === openNumber) ?? due[0];
}

async function send(plant) {
  try {
    await (needsAnswer(plant) ? ask(plant) : save(plant));
  } catch (error) {
    if (error instanceof Unreachable) throw error;
    await change(plant.number, stored => stored.failure = {attempt: attempt(plant), message: error.message});
  }
}

function report(model, trouble) {
  if (JSON.stringify([model, trouble]) === JSON.stringify([server.model, server.trouble])) return;
  Object.assign(server, {model, trouble});
  changes.dispatchEvent(new Event("change"));
}

// One plant at a time, the open one first, so that its answer comes soon on a slow network.
async function sendAll(openNumber) {
  if (isSending) return;
  isSending = true;
  try {
    const described = await requestJson(`model?known=${server.model?.digest ?? ""}`, {}, 5 * POLL_MS);
    report({...server.model, ...described}, "");
    for (let plant; (plant = nextPlant(openNumber()));) await send(plant);
  } catch (error) {
    report(server.model, error.message);
  } finally {
    isSending = false;
  }
}

export function keepSending(openNumber) {
  changes.addEventListener("change", () => server.model && !server.trouble && nextPlant() && sendAll(openNumber));
  setInterval(() => sendAll(openNumber), POLL_MS);
  sendAll(openNumber);
}
