// What the page does in the browser. `app.py` calls these with the controls' values in the order of `names`.
({ names, start, stages }) => ({
  // A view is shown only while the controls still have the values that it was drawn for.
  current: (result, values) => result && JSON.stringify(result.asked) === JSON.stringify(values) ? result : {},
  // The address holds what differs from the start, so reloading keeps it.
  remember(values) {
    // The first tab reports itself as soon as it is drawn, which can be before the address has been read.
    if (!window.addressIsRead) return;
    const changed = names.map((name, n) => [name, values[n] ?? ""]).filter(([name, value]) => value !== start[name]);
    history.replaceState(null, "", `${location.pathname}?${new URLSearchParams(changed)}`);
  },
  recall() {
    window.addressIsRead = true;
    return names.map((name) => new URLSearchParams(location.search).get(name) ?? start[name]);
  },
  // A dropdown reports an input whenever it loses the focus.
  choose: (dataset, before, stage, row, piece) =>
    dataset === before ? [before, stage, row, piece] : [dataset, stages[dataset], "0", "0"],
})
