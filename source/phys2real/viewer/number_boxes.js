// Lets a user type a number into the box beside a slider, one key at a time.
//
// viser parses the box after every key and writes the result back into it. That turns "-0" into "0", so "-0.25" ends
// as 0.25, and any value that the server sets replaces what is half typed. So while a box is being edited, its text
// belongs to the user: viser cannot write to it, and hears of it only after a pause, on Enter, or when it is left.

if (window.guardsNumberBoxes) return; // a tab that reconnects is sent this function's body again
window.guardsNumberBoxes = true;

const PAUSE_MILLISECONDS = 1000;
const nativeValue = Object.getOwnPropertyDescriptor(HTMLInputElement.prototype, "value");
let edit = null;

function begin(box) {
  if (edit?.box === box) return;
  end();
  // React watches a box through a `value` property that it puts on the element.
  edit = { box, reactValue: Object.getOwnPropertyDescriptor(box, "value"), isUnsent: false, timer: 0 };
  Object.defineProperty(box, "value", { configurable: true, get: nativeValue.get, set() {} });
  box.setSelectionRange = box.focus = () => {};
}

function send() {
  const { box, reactValue, isUnsent } = edit;
  const { value: text, selectionStart, selectionEnd } = box;
  const number = Number(text.replace(",", ".").replace("\u2212", "-"));
  edit.isUnsent = false;
  if (!isUnsent || !text.trim() || !Number.isFinite(number)) return;
  reactValue.set.call(box, ""); // React ignores an event unless the text differs from what it last wrote
  nativeValue.set.call(box, number.toFixed(6));
  box.dispatchEvent(Object.assign(new Event("input", { bubbles: true }), { isForViser: true }));
  nativeValue.set.call(box, text);
  HTMLInputElement.prototype.setSelectionRange.call(box, selectionStart, selectionEnd);
}

function end() {
  if (!edit) return;
  const { box, reactValue, timer } = edit;
  clearTimeout(timer);
  send();
  edit = null;
  Object.defineProperty(box, "value", reactValue);
  delete box.setSelectionRange;
  delete box.focus;
  box.value = box.defaultValue; // React keeps this attribute at the slider's value
}

function listen(name, handle, isBeforeViser = true) {
  const isNumberBox = (element) => element.matches?.("input.mantine-NumberInput-input");
  const listener = (event) => isNumberBox(event.target) && !event.isForViser && handle(event);
  window.addEventListener(name, listener, isBeforeViser);
}

listen("focusin", (event) => begin(event.target));
// viser clamps a box's number as the box is left. What was typed is sent after that, so the page can say why it changed.
listen("focusout", end, false);
listen("input", (event) => {
  event.stopPropagation();
  begin(event.target);
  edit.isUnsent = true;
  clearTimeout(edit.timer);
  edit.timer = setTimeout(send, PAUSE_MILLISECONDS);
});
listen("keydown", (event) => {
  if (["Enter", "ArrowUp", "ArrowDown"].includes(event.key)) return end();
  event.stopPropagation();
  begin(event.target);
});
