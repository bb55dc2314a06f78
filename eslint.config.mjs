const readonly = (names) => Object.fromEntries(names.map((name) => [name, "readonly"]));
const browser = ["document", "window", "location", "history", "localStorage", "navigator", "URL", "URLSearchParams", "Blob", "atob"];
const served = ["fetch", "AbortController", "TextDecoderStream", "XMLSerializer"];
const common = ["byId", "make", "settings", "copyButton"]; // from drawing/templates/common.js

export default [
  {
    files: ["src/**/*.js"],
    // The pages are opened from disk, where modules do not load.
    languageOptions: { sourceType: "script", globals: readonly(browser) },
    rules: { "no-undef": "error", "no-unused-vars": "error", eqeqeq: "error" },
  },
  {
    files: ["src/vitscope/app/**/*.js"],
    languageOptions: { sourceType: "module", globals: readonly([...served, ...common]) },
  },
];
