"use strict";
const table = document.getElementById("capabilities");
if (table) {
  let rows = [...table.tBodies];
  const headers = [...table.tHead.rows[0].cells];
  const search = document.getElementById("search");
  const state = document.getElementById("state");
  const texts = new Map();
  const getToggle = (row) => row.querySelector("th a");
  const getCellValue = (row, column) => row.rows[0].cells[column].dataset.value;

  const setOpen = (row, open) => {
    row.classList.toggle("open", open);
    getToggle(row).setAttribute("aria-expanded", open);
    row.rows[1].cells[0].colSpan = headers.filter((header) => header.offsetParent).length;
  };

  const getRowText = (row) => {
    if (!texts.has(row)) texts.set(row, row.textContent.toLowerCase());
    return texts.get(row);
  };

  // An exact id comes first, then a part of an id, then a goal. Rows of equal rank keep the column order.
  const getSearchRank = (row, query) => {
    if (!query || row.hidden) return 4;
    const id = getCellValue(row, 0);
    const title = row.rows[0].cells[0].textContent.toLowerCase();
    return [id === query, id.startsWith(query), id.includes(query), title.includes(query), true].indexOf(true);
  };

  const filterRows = () => {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    for (const row of rows) {
      const inState = !state.value || getCellValue(row, 1) === state.value;
      row.hidden = !(inState && words.every((word) => getRowText(row).includes(word)));
    }
    const query = words.join(" ");
    const ranked = rows.toSorted((a, b) => getSearchRank(a, query) - getSearchRank(b, query));
    if (ranked.some((row, index) => row !== table.tBodies[index])) table.append(...ranked);
    document.getElementById("shown").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  };

  // An unknown value goes last in both directions.
  const sortRows = (header) => {
    const numeric = header.classList.contains("number");
    const before = header.getAttribute("aria-sort");
    const sign = (before ? before === "ascending" : numeric) ? -1 : 1;
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const keyed = rows.map((row) => [getCellValue(row, header.cellIndex), row]);
    keyed.sort(([a], [b]) => (a && b ? sign * (numeric ? a - b : a.localeCompare(b)) : !a - !b));
    rows = keyed.map(([, row]) => row);
    table.append(...rows);
  };

  // The address names the one open row, so that a reload, a copied link and Back all show the same.
  const openOnly = (row) => {
    for (const other of table.querySelectorAll(".open")) setOpen(other, false);
    if (row) setOpen(row, true);
  };

  const toggleRow = (row) => {
    const top = row.getBoundingClientRect().top;
    const target = row.classList.contains("open") ? null : row;
    history.pushState(null, "", `#${target?.id ?? "library"}`);
    openOnly(target);
    scrollBy(0, row.getBoundingClientRect().top - top);
  };

  const revealRow = (hash) => {
    const row = rows.find((row) => `#${row.id}` === hash);
    openOnly(row);
    if (!row) return;
    if (row.hidden) {
      search.value = state.value = "";
      filterRows();
    }
    getToggle(row).focus({ preventScroll: true });
    row.scrollIntoView();
  };

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    const row = event.target.closest("#capabilities > tbody > tr:first-child")?.parentElement;
    if (row && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      toggleRow(row);
    } else if (link?.getAttribute("href") === location.hash) {
      revealRow(location.hash);
    }
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== search) {
      event.preventDefault();
      search.focus();
    }
  });
  for (const header of headers) header.addEventListener("click", () => sortRows(header));
  for (const control of [search, state]) control.addEventListener("input", filterRows);
  for (const row of rows) getToggle(row).setAttribute("aria-expanded", false);
  addEventListener("hashchange", () => revealRow(location.hash));
  addEventListener("resize", () => table.querySelectorAll(".open").forEach((row) => setOpen(row, true)));

  table.classList.add("scripted");
  document.querySelector(".tools").hidden = false;
  filterRows();
  revealRow(location.hash);
}
