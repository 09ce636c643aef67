// What the page does in the browser. `page.py` calls these with the controls' values in the order of `names`.
({ names, start, stages, own, controlsOfViews }) => ({
  // Returns for each view, and then for the YAML, what it should be drawn for. A closed tab keeps what it has.
  wanted(openTab, values) {
    window.wantedViews ??= {};
    const all = Object.fromEntries(names.map((name, n) => [name, values[n] ?? ""]));
    // The first tab reports itself as soon as it is drawn, which can be before the address has been read.
    if (window.addressIsRead) {
      this.remember(openTab, all);
      // Only the Row tab tells the config's own datasets apart.
      const seen = openTab !== "row" && own.includes(all.dataset) ? { ...all, dataset: start.dataset } : all;
      const controls = controlsOfViews[openTab] ?? [];
      const asked = Object.fromEntries(controls.map((name) => [name, seen[name]]));
      // A run may have added answers since that tab was last open.
      if (openTab !== "answers") window.leftAnswers = Date.now();
      window.wantedViews[openTab] = JSON.stringify(openTab === "answers" ? { ...asked, since: window.leftAnswers } : asked);
    }
    return [...Object.keys(controlsOfViews).map((tab) => window.wantedViews[tab] ?? ""), JSON.stringify(all)];
  },
  // The address holds the tab and what differs from the start, so reloading keeps them. Gradio puts the theme there.
  remember(openTab, all) {
    const kept = [...new URLSearchParams(location.search)].filter(([name]) => name.startsWith("__"));
    const changed = Object.entries({ tab: openTab, ...all }).filter(([name, value]) => value !== (start[name] ?? "row"));
    history.replaceState(null, "", `${location.pathname}?${new URLSearchParams([...kept, ...changed])}`);
  },
  // Returns the controls' values, the last dataset, the open tab, and the bar of tabs.
  recall() {
    window.addressIsRead = true;
    const address = new URLSearchParams(location.search);
    const values = names.map((name) => address.get(name) ?? start[name]);
    const tab = Object.hasOwn(controlsOfViews, address.get("tab")) ? address.get("tab") : "row";
    return [...values, values[0], tab, { __type__: "update", selected: tab }];
  },
  // A dropdown reports an input whenever it loses the focus.
  choose: (dataset, before, stage, row, piece) =>
    dataset === before ? [before, stage, row, piece] : [dataset, stages[dataset] ?? stage, "0", "0"],
})
