// Every page works without this script. It refreshes the `data-live` regions and implements "select all".
"use strict";

const POLL_INTERVAL_MS = 2000;
const MAX_REFRESH_INTERVAL_MS = 60000; // Midnight and verifications change a page without adding an entry.
const renderedHtml = new Map([...document.querySelectorAll("[data-live]")].map((region) => [region.id, region.innerHTML]));
const fullSearchLink = document.getElementById("whole"); // Present if the server rendered a partial search result.
const refreshUrl = fullSearchLink?.href ?? document.body.dataset.refreshUrl;
let entryCount = fullSearchLink ? NaN : Number(document.body.dataset.entries);
let lastRefreshTime = Date.now();

async function fetchPath(path) {
  // The server renders this page's form key again, so that an unchanged form compares equal.
  const response = await fetch(path, { headers: { "X-Owl-Refresh": document.body.dataset.formKey } });
  if (!response.ok) throw new Error(`${path}: ${response.status}`, { cause: response.status });
  return response;
}

// Remove the controls of rows that were decided or changed elsewhere, without moving any other row.
function disableStaleRows(region, freshRegion) {
  const currentItems = new Set([...freshRegion.querySelectorAll("[data-item]")].map((row) => row.dataset.item));
  for (const row of region.querySelectorAll("[data-item]:not(.stale)")) {
    if (currentItems.has(row.dataset.item)) continue;
    row.classList.add("stale");
    for (const control of row.querySelectorAll("button, input")) Object.assign(control, { disabled: true, checked: false });
  }
}

// Return false if the user is reading the region, in which case the update is retried later.
function updateRegion(region, freshRegion) {
  if (renderedHtml.get(region.id) === freshRegion.innerHTML) return true;
  // Rows with buttons never move, because a click meant for one row would hit another.
  if (region.dataset.live === "ask" && (!region.dataset.shape || region.dataset.shape !== freshRegion.dataset.shape)) {
    disableStaleRows(region, freshRegion);
    document.getElementById("changed").hidden = false;
    return true;
  }
  const selection = getSelection();
  if (region.querySelector("details[open]") || (!selection.isCollapsed && region.contains(selection.anchorNode))) return false;
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  renderedHtml.set(region.id, freshRegion.innerHTML);
  region.replaceWith(freshRegion);
  if (focused) [...freshRegion.querySelectorAll(focused.tagName)].find((control) => isSameControl(control, focused))?.focus();
  return true;
}

function isSameControl(first, second) {
  return first.href ? first.href === second.href : first.outerHTML === second.outerHTML;
}

async function refreshPage() {
  const page = new DOMParser().parseFromString(await (await fetchPath(refreshUrl)).text(), "text/html");
  const results = [...page.querySelectorAll("[data-live]")].map((freshRegion) => {
    const region = document.getElementById(freshRegion.id);
    return !region || updateRegion(region, freshRegion);
  });
  if (results.every(Boolean)) entryCount = Number(page.body.dataset.entries);
  lastRefreshTime = Date.now();
}

async function pollForChanges() {
  const startTime = Date.now();
  if (!document.hidden) {
    let noticeId = "";
    try {
      const { entries } = await (await fetchPath("/api/pulse")).json();
      if (entries !== entryCount || startTime - lastRefreshTime > MAX_REFRESH_INTERVAL_MS) await refreshPage();
    } catch (error) {
      noticeId = error.cause === 401 ? "signed-out" : "offline";
    }
    for (const id of ["offline", "signed-out"]) document.getElementById(id).hidden = id !== noticeId;
  }
  // Limit polling to a twentieth of the server's time, however slow the page is.
  setTimeout(pollForChanges, Math.max(POLL_INTERVAL_MS, Math.min(20 * (Date.now() - startTime), MAX_REFRESH_INTERVAL_MS)));
}

document.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-select-all]")) return;
  for (const checkbox of target.form.querySelectorAll("[type=checkbox]:enabled")) checkbox.checked = target.checked;
});

// Omit empty filters from the URL.
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.method === "get") for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

// Ignore a double click. The server would reject it too, but would show its notice in place of the result.
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.target.ariaBusy) event.preventDefault();
  event.target.ariaBusy = "true";
});
addEventListener("pageshow", () => document.querySelectorAll("form").forEach((form) => (form.ariaBusy = null)));

if (renderedHtml.size) setTimeout(pollForChanges, fullSearchLink ? 0 : POLL_INTERVAL_MS);
