// The forms work without this script. It asks before those marked data-confirm, shows that one is on its way, and
// adds items to a list.

document.documentElement.classList.add("has-script");

document.addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  if (form.method !== "post") return;
  const question = submitter?.dataset.confirm ?? form.dataset.confirm;
  if (form.ariaBusy || (question && !confirm(question))) return event.preventDefault();
  form.ariaBusy = "true";
  submitter?.classList.add("pressed");
});

// The back button brings a page back as it was left.
window.addEventListener("pageshow", () => {
  document.querySelectorAll("form[aria-busy]").forEach((it) => (it.ariaBusy = null));
  document.querySelectorAll(".pressed").forEach((it) => it.classList.remove("pressed"));
  if (location.hash === "#say") document.querySelector("#say :is(textarea, input:not([type=hidden]))")?.focus();
  nameCorrections();
});

// A button that names a call must not go on naming arguments that were changed.
function nameCorrections() {
  const call = document.querySelector("[data-corrected]");
  const corrections = document.querySelector("[data-corrections]");
  if (!call || !corrections) return;
  const isChanged = (it) =>
    it.type === "checkbox" ? it.checked !== it.defaultChecked
    : it.options ? it.selectedIndex > 0 ? !it.selectedOptions[0].defaultSelected : it.querySelector("[selected]")
    : it.value !== it.defaultValue;
  const isCorrected = "changed" in corrections.dataset || [...corrections.querySelectorAll("[name]")].some(isChanged);
  call.textContent = isCorrected ? call.dataset.corrected : call.dataset.asked;
}

document.addEventListener("input", nameCorrections);

document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-add]")) return;
  const last = target.previousElementSibling;
  const { item: list, index } = last.dataset;
  const added = last.cloneNode(true);
  const renumbered = (name) => list + (+index + 1) + name.slice((list + index).length);
  added.dataset.index = +index + 1;
  added.querySelectorAll("[data-item]").forEach((it) => (it.dataset.item = renumbered(it.dataset.item)));
  for (const control of added.querySelectorAll("[name]")) {
    control.name = renumbered(control.name);
    if (control.type === "checkbox") control.checked = false;
    else control.value = "";
  }
  const title = added.querySelector("legend, label").firstChild;
  title.data = title.data.replace(/\d+(?=\s*$)/, +index + 2);
  last.after(added);
  added.querySelector("[name]").focus();
});
