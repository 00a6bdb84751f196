// A scrolling box that keeps its end in view as its text grows, but holds still for someone who reads or selects.

import { render } from "./dom.js";

const NEAR_END_PX = 8;

export class Follower {
  #box;
  #top = 0; // where it was last scrolled to from here

  constructor(box) {
    this.#box = box;
    new ResizeObserver(() => this.isBeingRead || this.#scrollToEnd()).observe(box);
  }

  get isBeingRead() {
    const { scrollTop, scrollHeight, clientHeight } = this.#box;
    const selection = getSelection();
    const isScrolledAway = scrollTop !== this.#top && scrollHeight - scrollTop - clientHeight > NEAR_END_PX;
    return isScrolledAway || (!selection.isCollapsed && selection.containsNode(this.#box, true));
  }

  show(...views) {
    const isBeingRead = this.isBeingRead;
    render(this.#box, views);
    if (!isBeingRead) this.#scrollToEnd();
  }

  clear() {
    render(this.#box);
    this.#top = 0;
  }

  #scrollToEnd() {
    this.#box.scrollTop = this.#box.scrollHeight;
    this.#top = this.#box.scrollTop;
  }
}
