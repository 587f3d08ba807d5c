// Pages work without this. It keeps a page marked data-live up to date, and asks before a form marked data-confirm.

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

const focusable = (root) => [...root.querySelectorAll("a, button, summary")];

async function refresh() {
  const main = document.querySelector("main[data-live]");
  if (!main) return;
  const began = performance.now();
  try {
    const reply = document.hidden ? null : await fetch(location.href, { redirect: "error" });
    if (reply?.ok && getSelection().isCollapsed) {
      const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main");
      const open = new Set([...main.querySelectorAll("details[open]")].map((it) => it.dataset.id));
      fresh.querySelectorAll("details").forEach((it) => (it.open = open.has(it.dataset.id)));
      if (!fresh.isEqualNode(main)) {
        const focused = focusable(main).indexOf(document.activeElement);
        main.replaceWith(fresh);
        focusable(fresh)[focused]?.focus({ preventScroll: true });
      }
    }
  } catch {
    // The console is away for now.
  }
  // A page that is slow to make is asked for less often.
  setTimeout(refresh, 1000 + 4 * (performance.now() - began));
}

setTimeout(refresh, 500);
