// Sorts and filters the tables. Cells without a number go last in either direction.

function numberIn(cell) {
  return parseFloat(cell.textContent.replaceAll(",", ""));
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const isText = heading.classList.contains("text");
  const firstOrder = isText || heading.cellIndex === 0 ? "ascending" : "descending";
  const reverse = { ascending: "descending", descending: "ascending" };
  const order = reverse[heading.getAttribute("aria-sort")] ?? firstOrder;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
  const sign = order === "ascending" ? 1 : -1;
  const rows = [...body.rows].sort((...pair) => {
    const [a, b] = pair.map((row) => row.cells[heading.cellIndex]);
    if (isText) return sign * a.textContent.localeCompare(b.textContent);
    const [x, y] = [numberIn(a), numberIn(b)];
    return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y);
  });
  body.append(...rows);
}

function filterBy(query) {
  const terms = query.toLowerCase().split(",").map((term) => term.trim()).filter(Boolean);
  for (const row of document.querySelectorAll("tbody tr")) {
    const texts = [...row.querySelectorAll(".text")].map((cell) => cell.textContent.toLowerCase());
    const matches = terms.some((term) => texts.some((text) => text.includes(term)));
    row.hidden = terms.length > 0 && !matches;
  }
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
document.getElementById("filter").addEventListener("input", (event) => filterBy(event.target.value));
