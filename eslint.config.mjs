import js from "@eslint/js";
import globals from "globals";
import { readFileSync, readdirSync } from "node:fs";

const assets = "src/view/assets";

/** The page's scripts are joined into one, so each sees the top-level names of all. */
function pageNames() {
  const folder = new URL(`${assets}/`, import.meta.url);
  const scripts = readdirSync(folder).filter((name) => name.endsWith(".js"));
  const text = scripts.map((name) => readFileSync(new URL(name, folder), "utf8")).join("\n");
  const declared = [...text.matchAll(/^(?:const|let|function) (\w+|\[[^\]]*\])/gm)];
  return Object.fromEntries(declared.flatMap(([, names]) => names.match(/\w+/g)).map((name) => [name, "readonly"]));
}

export default [
  { ignores: ["target/"] },
  js.configs.recommended,
  { rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
  { files: ["**/*.mjs"], languageOptions: { globals: globals.node } },
  { files: ["editors/vscode/*.js"], languageOptions: { sourceType: "commonjs", globals: globals.node } },
  {
    files: [`${assets}/*.js`],
    languageOptions: { sourceType: "script", globals: { ...globals.browser, ...pageNames() } },
    rules: {
      "no-global-assign": ["error", { exceptions: ["chosenFault", "selection"] }],
      "no-redeclare": ["error", { builtinGlobals: false }],
      "no-unused-vars": ["error", { vars: "local" }],
      // A schedule's text must never be parsed as HTML.
      "no-restricted-properties": ["error", ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({ property }))],
    },
  },
];
