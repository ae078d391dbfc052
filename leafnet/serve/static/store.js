// The plants, kept in the browser's IndexedDB so that they outlast a reload. Every tab at this address shares them.
//
// A plant has:
//   number   which the database gives, and never gives again
//   key      random, and so unique among all the browsers that save to one folder
//   name, tag, time
//   photos   each with an `id`, a `name`, a `size` and the numbers of its `leftOut` leaves
//   lineage  the name that a person gave it, after any coarser ranks; or null
//   named    the ids of the photos that it had when that name was given
//   removed  true once it is taken off the list. It stays in the database, for Undo, until the list is cleared.
//   answer, saved, failure  which sync.js keeps
// A photo's bytes and an answer's pictures are large, so they lie in stores of their own.

export const plants = new Map();
export const changes = new EventTarget();
const otherTabs = new BroadcastChannel("leafnet");
let database;

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function read(store, key) {
  return result(database.transaction(store).objectStore(store).get(key));
}

// Runs `work` as one transaction, so that a plant is never kept without its photos, nor two tabs' edits mixed.
async function write(work) {
  const transaction = database.transaction(["plants", "photos", "cards"], "readwrite");
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(new Error(`The browser could not keep this (${transaction.error?.name}). It may be full.`));
  });
  const stores = Object.fromEntries([...transaction.objectStoreNames].map(name => [name, transaction.objectStore(name)]));
  const [number] = await Promise.all([work(stores), ended]);
  otherTabs.postMessage(number);
  await refresh(number);
  return number;
}

async function refresh(number) {
  const plant = await read("plants", number);
  if (plant) plants.set(number, plant);
  else plants.delete(number);
  changes.dispatchEvent(new Event("change"));
}

// A phone may put a tab to sleep, and close its connection, so all is read again whenever the page comes back.
export async function load() {
  const opening = indexedDB.open("leafnet", 1);
  opening.onupgradeneeded = () => {
    opening.result.createObjectStore("plants", {keyPath: "number", autoIncrement: true});
    opening.result.createObjectStore("photos");
    opening.result.createObjectStore("cards");
  };
  const opened = await result(opening);
  database?.close();
  database = opened;
  otherTabs.onmessage = event => refresh(event.data);
  const all = await result(database.transaction("plants").objectStore("plants").getAll());
  plants.clear();
  for (const plant of all) plants.set(plant.number, plant);
}

function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), byte => byte.toString(16).padStart(2, "0")).join("");
}

// Calls `edit(plant, stores)` on the plant as it is stored now.
export function change(number, edit) {
  return write(async stores => {
    const plant = await result(stores.plants.get(number));
    if (plant) {
      edit(plant, stores);
      stores.plants.put(plant);
    }
    return number;
  });
}

function attach(plant, stores, file, bytes) {
  const id = randomId();
  stores.photos.put({bytes, type: file.type}, [plant.number, id]);
  plant.photos.push({id, name: file.name, size: file.size, leftOut: []});
  plant.time ??= Date.now();
}

export async function addPlant(name = "", file = null) {
  const bytes = await file?.arrayBuffer();
  return write(async stores => {
    const plant = {key: randomId(), name, tag: "", photos: [], lineage: null, named: [], saved: ""};
    plant.number = await result(stores.plants.add(plant));
    if (file) attach(plant, stores, file, bytes);
    return result(stores.plants.put(plant));
  });
}

// The bytes are copied, since a camera's file may be gone after a reload.
export async function addPhoto(number, file) {
  const bytes = await file.arrayBuffer();
  return change(number, (plant, stores) => attach(plant, stores, file, bytes));
}

export function forget(number) {
  return write(stores => {
    stores.plants.delete(number);
    stores.cards.delete(number);
    stores.photos.delete(IDBKeyRange.bound([number], [number + 1]));
    return number;
  });
}

export async function photoBlob(plant, photo) {
  const {bytes, type} = await read("photos", [plant.number, photo.id]);
  return new Blob([bytes], {type});
}

export function cardOf(plant) {
  return read("cards", plant.number);
}
