// Runs in the page before its own scripts: control of its timers, and a search for text that cannot be read.

(() => {
  const SPEED = 8; // The page polls this many times as often, so that tests wait less.
  const DEADLINE_MS = 120_000;
  const LEAST_CONTRAST = 4.5; // WCAG's level AA
  const realTimeout = window.setTimeout.bind(window);
  let [thawed, onThaw, onPause] = [null, null, null];

  // The page sets a timer after each poll, and at no other time.
  window.setTimeout = (then, ms) => {
    onPause?.();
    return realTimeout(async () => (await thawed, then()), ms / SPEED);
  };
  const pause = () => new Promise((resolve, reject) => {
    onPause = resolve;
    realTimeout(reject, DEADLINE_MS, new Error("The page has stopped polling."));
  });
  window.nextPoll = () => pause().then(pause);

  // A headless browser has no hidden tabs.
  window.hide = (value) => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
  };
  // As browsers do to a tab that stays hidden, so that it misses whatever happens meanwhile.
  window.freeze = async () => {
    await pause();
    thawed = new Promise((resolve) => (onThaw = resolve));
    hide(true);
  };
  window.thaw = () => (onThaw(), hide(false));

  window.chartsFit = () => {
    const chart = document.querySelector(".plot svg");
    return chart && Math.abs(chart.viewBox.baseVal.width - chart.clientWidth) <= 1;
  };

  window.paintStates = (tone) => {
    for (const element of document.querySelectorAll(".state, .process, .verdict")) {
      element.classList.remove("good", "busy", "warn", "bad");
      element.classList.add(tone);
    }
  };

  const ancestors = (element) => (element ? [element, ...ancestors(element.parentElement)] : []);

  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminances = new Map();

  function luminance(layers) {
    if (!luminances.has(String(layers))) luminances.set(String(layers), measure(layers));
    return luminances.get(String(layers));
  }

  function measure(layers) {
    canvas.clearRect(0, 0, 1, 1);
    for (canvas.fillStyle of layers) canvas.fillRect(0, 0, 1, 1);
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => linear(value / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  }

  function contrast(element) {
    const behind = ancestors(element).map((each) => getComputedStyle(each).backgroundColor).reverse();
    const ink = getComputedStyle(element)[element instanceof SVGElement ? "fill" : "color"];
    const both = [luminance(behind), luminance([...behind, ink])];
    return (Math.max(...both) + 0.05) / (Math.min(...both) + 0.05);
  }

  function texts(root) {
    const [walker, found] = [document.createTreeWalker(root, NodeFilter.SHOW_TEXT), []];
    while (walker.nextNode()) {
      const range = new Range();
      range.selectNode(walker.currentNode);
      const { data: text, parentElement: element } = walker.currentNode;
      if (text.trim() && element.checkVisibility()) found.push({ text, element, lines: [...range.getClientRects()] });
    }
    return found;
  }

  function isCutOff({ element, lines }) {
    const clips = (each) => each.matches("html, .panel, .process") || getComputedStyle(each).overflowX !== "visible";
    return ancestors(element).filter(clips).map((each) => each.getBoundingClientRect())
      .some((box) => lines.some((line) => line.left < box.left - 1 || line.right > box.right + 1));
  }

  const shared = (a, b, from, to) => Math.min(a[to], b[to]) - Math.max(a[from], b[from]);
  const overlap = (a, b) => shared(a, b, "left", "right") > 1 && shared(a, b, "top", "bottom") > 4;
  const layer = ({ element }) => element.closest(".tip, #events, #log"); // These float or scroll over the rest.

  window.unreadable = (root = document.body) =>
    texts(root).flatMap((one, index, all) => [
      ...(isCutOff(one) ? [`cut off: ${one.text}`] : []),
      ...(contrast(one.element) < LEAST_CONTRAST ? [`faint: ${one.text}`] : []),
      ...all.slice(0, index)
        .filter((other) => one.lines.some((a) => other.lines.some((b) => overlap(a, b))) && layer(one) === layer(other))
        .map((other) => `overlap: ${one.text} and ${other.text}`),
    ]);
})();
