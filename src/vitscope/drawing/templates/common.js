/* exported byId, make, stored, download, settings, copyButton */
"use strict";

const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes, so users' text is never read as markup.
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Returns an object that is kept in localStorage, if the browser allows it, and a function that sets one entry.
// All tabs share it.
function stored(key) {
  const value = {};
  const read = () => {
    try {
      Object.assign(value, JSON.parse(localStorage.getItem(key)));
    } catch {
      // storage is switched off
    }
  };
  const set = (name, entry) => {
    read();
    value[name] = entry;
    try {
      localStorage.setItem(key, JSON.stringify(value));
    } catch {
      // storage is switched off or full
    }
  };
  read();
  window.addEventListener("storage", read);
  return [value, set];
}

function download(name, value) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(value, null, 1)], { type: "application/json" }));
  make("a", { href, download: name }).click();
}

// A button that copies an element's text. Where the browser refuses, the text is left selected.
function copyButton(element) {
  const button = make("button", { type: "button", className: "copy" }, "Copy");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(element.textContent);
      button.textContent = "Copied";
    } catch {
      window.getSelection().selectAllChildren(element);
      button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
    }
    window.setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

// The page's state, which is kept in its URL after the #.
const settings = () => new URLSearchParams(location.hash.slice(1));
