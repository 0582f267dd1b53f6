for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const head = button.parentElement, body = head.closest("table").tBodies[0];
    const sign = head.ariaSort === "ascending" ? -1 : 1;
    const order = new Intl.Collator(undefined, { numeric: true });
    const rows = [...body.rows].map((row) => {
      const text = row.cells[head.cellIndex].textContent;
      return { row, text, value: text === "" ? NaN : Number(text.split(" ± ")[0]) };
    });
    rows.sort((a, b) => isNaN(a.value) - isNaN(b.value) || sign * (a.value - b.value || order.compare(a.text, b.text)));
    for (const other of head.parentElement.cells) other.ariaSort = null;
    head.ariaSort = sign > 0 ? "ascending" : "descending";
    for (const { row } of rows) body.append(row);
  });
}
