const browser = ["document", "window", "location", "history", "localStorage", "URL", "URLSearchParams", "Blob", "atob"];

export default [
  {
    files: ["src/**/*.js"],
    // The pages are opened from disk, where modules do not load.
    languageOptions: { sourceType: "script", globals: Object.fromEntries(browser.map((name) => [name, "readonly"])) },
    rules: { "no-undef": "error", "no-unused-vars": "error", eqeqeq: "error" },
  },
];
