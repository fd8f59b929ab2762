// `msccl lsp`, as an editor meets it.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { startEditor } from "./editor.mjs";

const RING = `import chain
import "parts/order.msccl"

# 😀 Each input goes once round a ring.
algorithm ring(ranks = 4): allgather {
    scratch spare[2][ranks]
    for r in 0..ranks {
        output[r][r] = input[r]
        pass_along(input[r], [output[after(r, k, ranks)][r] for k in 1..ranks])
    }
}
`;
const ORDER = "# The rank that is k places on.\nlet after(r, k, n) = (r + k) % n\n";
const OTHER = 'import "../parts/order.msccl"\nlet second = after(0, 1, 2) # after\n';

async function openRing(t, settings) {
  const editor = await startEditor(t, { "ring.msccl": RING, "parts/order.msccl": ORDER, "more/other.msccl": OTHER }, settings);
  await editor.open("ring.msccl");
  return editor;
}

const check = (name, body) => test(name, { timeout: 300_000 }, body);
const places = (diagnostics) => diagnostics.map((it) => `${it.range.start.line + 1} ${it.code}`);
const labels = (items) => items.map((it) => it.label);

check("several syntax errors and unknown names show at once, and go when mended", async (t) => {
  const editor = await openRing(t);
  const slips = [["[2][ranks]", "[2,ranks]"], ["0..ranks {", "0..ranks if {"], ["= input[r]", "= inptu[r]"]];
  for (const [right, wrong] of slips) await editor.replace("ring.msccl", right, wrong);
  const found = await editor.diagnostics("ring.msccl", 3);
  assert.deepEqual(places(found), ["6 msccl::syntax", "7 msccl::syntax", "8 msccl::unknown_name"]);
  assert.deepEqual(found[2].range, { start: editor.at("ring.msccl", "|inptu"), end: editor.at("ring.msccl", "inptu|") });
  assert.match(found[2].message, /did you mean `input`/);
  for (const [right, wrong] of slips) await editor.replace("ring.msccl", wrong, right);
  await editor.hints("ring.msccl");
  await editor.diagnostics("ring.msccl", 0);
});

check("a fault of the proof shows at its line, or at the call of the library that has it", async (t) => {
  const editor = await openRing(t);
  await editor.replace("ring.msccl", "[r] = input[r]", "[r] = input[0]");
  assert.deepEqual(places(await editor.diagnostics("ring.msccl", 1)), ["8 msccl::wrong_result"]);
  await editor.replace("ring.msccl", "[r] = input[0]", "[r] = input[r]");
  await editor.replace("ring.msccl", "pass_along(input[r]", "pass_along(input[0]");
  const found = await editor.diagnostics("ring.msccl", 1);
  assert.deepEqual(places(found), ["9 msccl::wrong_result"]);
  assert.match(found[0].relatedInformation[0].location.uri, /chain\.msccl$/);
});

check("an edit of an import counts before it is saved, and so does a change on the disk", async (t) => {
  const editor = await openRing(t);
  await editor.open("parts/order.msccl");
  await editor.replace("parts/order.msccl", " % n", "");
  assert.deepEqual(places(await editor.diagnostics("ring.msccl", 1)), ["9 msccl::out_of_bounds"]);
  await editor.diagnostics("parts/order.msccl", 0);

  const uri = editor.uri("parts/order.msccl");
  await editor.connection.sendNotification("textDocument/didClose", { textDocument: { uri } });
  await editor.hints("ring.msccl");
  writeFileSync(join(editor.folder, "parts/order.msccl"), ORDER.replace("% n", "% % n"));
  await editor.connection.sendNotification("workspace/didChangeWatchedFiles", { changes: [{ uri, type: 2 }] });
  assert.deepEqual(places(await editor.diagnostics("ring.msccl", 1)), ["2 msccl::syntax"]);
});

check("each line's share of the time is what simulate prints, under the settings", async (t) => {
  const editor = await openRing(t, { defines: { ranks: 8, unrelated: [1, 2] } });
  assert.match((await editor.hints("ring.msccl"))[5], / µs for 1M bytes on dgx-h100$/);
  const msccl = { topology: "dgx-a100:2", bytes: "64M", defines: { ranks: 16 } };
  await editor.connection.sendNotification("workspace/didChangeConfiguration", { settings: { msccl } });
  const command = "simulate ring.msccl --topology dgx-a100:2 --bytes 64M --json".split(" ");
  const { time_us: total, critical_path: path } = JSON.parse(execFileSync("msccl", command, { cwd: editor.folder }));
  const shares = path.filter((it) => it.file === "ring.msccl")
    .map((it) => [it.line, `${(100 * it.time_us / total).toFixed(0)}%, ${it.time_us.toFixed(2)} µs`]);
  assert.equal(shares[0][0], 9);
  const expected = { 5: `${total.toFixed(2)} µs for 64M bytes on dgx-a100:2`, ...Object.fromEntries(shares) };
  assert.deepEqual(await editor.hints("ring.msccl"), expected);
});

check("what stops a proof or a prediction is said, and print shows at its line", async (t) => {
  const editor = await openRing(t, { topology: "no-such-machine" });
  assert.match((await editor.diagnostics("ring.msccl", 1))[0].message, /no-such-machine/);
  await editor.replace("ring.msccl", "output[r][r] =", "print(r); output[r][r] =");
  const printed = (await editor.diagnostics("ring.msccl", 2)).find((it) => it.code === "msccl::print");
  assert.deepEqual([printed.severity, printed.message], [3, "r = 0\nr = 1\nr = 2\nr = 3"]);
  await editor.replace("ring.msccl", "ranks = 4", "ranks");
  assert.match((await editor.diagnostics("ring.msccl", 1))[0].message, /`ranks` needs a value.*`defines`/s);
});

check("an edit kills the proof that it has outdated, and so does the editor's end", async (t) => {
  const editor = await openRing(t);
  await editor.hints("ring.msccl");
  const startLongProof = async () => {
    while (editor.provers().length) await sleep(10);
    await editor.replace("ring.msccl", "ranks = 4", "ranks = 2048");
    while (!editor.provers().length) await sleep(10);
    // A stopped process never ends by itself, however fast the machine is.
    const [prover] = editor.provers();
    await sleep(100);
    process.kill(Number(prover), "SIGSTOP");
    return prover;
  };
  const first = await startLongProof();
  assert.match((await editor.ask("hover", "ring.msccl", "af|ter")).contents.value, /k places on/);
  await editor.replace("ring.msccl", "ranks = 2048", "ranks = 4");
  assert.match((await editor.hints("ring.msccl"))[5], /on dgx-h100$/);
  assert.ok(!existsSync(`/proc/${first}`));

  const second = await startLongProof();
  await editor.connection.sendRequest("shutdown");
  await editor.connection.sendNotification("exit");
  assert.deepEqual(await editor.ended, [0, null]);
  assert.ok(!existsSync(`/proc/${second}`));
});

check("completion offers what is in sight, even in a broken line", async (t) => {
  const editor = await openRing(t);
  await editor.replace("ring.msccl", "output[r][r] = input[r]", "output[r][r] = sum(input[p] for p in 0..(ra");
  const offered = labels(await editor.ask("completion", "ring.msccl", "0..(ra|"));
  for (const name of ["ranks", "r", "p", "spare", "after", "pass_along", "input", "log2"]) assert.ok(offered.includes(name), name);
  for (const name of ["k", "n", "terms", "channel", "allreduce"]) assert.ok(!offered.includes(name), name);
  assert.equal(new Set(offered).size, offered.length);
  assert.ok(labels(await editor.ask("completion", "ring.msccl", "[output[after(r, |k")).includes("k"));
  const first = labels(await editor.ask("completion", "ring.msccl", "|scratch"));
  assert.deepEqual(["channel", "r", "spare"].map((it) => first.includes(it)), [true, false, false]);
  const importable = labels(await editor.ask("completion", "ring.msccl", "import ch|ain"));
  assert.deepEqual(["chain", "hypercube", "allgather_ring", "ranks"].map((it) => importable.includes(it)), [true, true, true, false]);
  assert.ok(labels(await editor.ask("completion", "ring.msccl", ": all|gather")).includes("reducescatter"));
  assert.deepEqual(await editor.ask("completion", "ring.msccl", "😀 Ea|ch"), []);
});

check("hover gives meanings and shapes, and keeps them while the text is broken", async (t) => {
  const editor = await openRing(t);
  await editor.replace("ring.msccl", "    scratch", "    channel log2(2)\n    scratch");
  await editor.hints("ring.msccl");
  await editor.replace("ring.msccl", "= input[r]", "= input[r");
  await editor.diagnostics("ring.msccl", 1);
  for (const [marked, expected] of [
    ["sp|are", "`spare[4][2][4]`: 8 chunks on each of 4 ranks."],
    ["[out|put[after", "`output[4][4]`: 4 chunks on each of 4 ranks."],
    ["lo|g2", "rounded down"],
    ["chan|nel", "messages use this channel"],
    ["0..ran|ks", "The number of ranks"],
    ["allg|ather", "in rank order"],
    ["pass_|along", "procedure pass_along(source, places)\n```\n\nCopies `source`"],
  ]) {
    const { value } = (await editor.ask("hover", "ring.msccl", marked)).contents;
    assert.ok(value.includes(expected), value);
  }
  assert.equal(await editor.ask("hover", "ring.msccl", "Each in|put"), null);
});

check("a definition is found in the file, in an import and in a library", async (t) => {
  const editor = await openRing(t);
  const definition = async (marked) => {
    const { uri, range } = await editor.ask("definition", "ring.msccl", marked);
    const line = readFileSync(new URL(uri), "utf8").split("\n")[range.start.line];
    return [uri.split("/").pop(), line.slice(range.start.character, range.end.character + 5)];
  };
  assert.deepEqual(await definition("(r, |k, ranks"), ["ring.msccl", "k in 1"]);
  assert.deepEqual(await definition("af|ter"), ["order.msccl", "after(r, k"]);
  assert.deepEqual(await definition("pass_along|"), ["chain.msccl", "pass_along(sour"]);
  assert.equal((await definition("parts/|order"))[0], "order.msccl");
});

check("an imported algorithm has its description, its definition and its share of the time", async (t) => {
  const text = "import allgather_ring\nalgorithm spread(ranks = 4): allgather {\n    allgather_ring(input, [output[r] for r in 0..ranks by 1])\n}\n";
  const editor = await startEditor(t, { "spread.msccl": text });
  await editor.open("spread.msccl");
  assert.match((await editor.hints("spread.msccl"))[3], /%/);
  const hover = async (marked) => (await editor.ask("hover", "spread.msccl", marked)).contents.value;
  assert.match(await hover("allgather_|ring("), /algorithm allgather_ring\(ranks = 8\)[^]*once round a ring/);
  assert.match(await hover("b|y 1"), /negative stride/);
  assert.match((await editor.ask("definition", "spread.msccl", "allgather_|ring(")).uri, /allgather_ring\.msccl$/);
});

check("a rename reaches files that are not open, and is refused if it would change a meaning", async (t) => {
  const editor = await openRing(t);
  const rename = (marked, newName) => editor.ask("rename", "ring.msccl", marked, { newName });
  const { changes } = await rename("af|ter", "onward");
  for (const name of ["ring.msccl", "parts/order.msccl", "more/other.msccl"]) {
    assert.equal(editor.edited(name, changes[editor.uri(name)]), editor.text(name).replace("after(", "onward("));
  }
  assert.equal((await editor.ask("references", "ring.msccl", "af|ter", { context: { includeDeclaration: false } })).length, 2);
  assert.deepEqual(Object.values((await rename("for |r in", "rank")).changes).map((it) => it.length), [7]);
  for (const [marked, name, complaint] of [
    ["for |r in", "k", /clash/],
    ["for |r in", "input", /clash/],
    ["for |r in", "for", /cannot be/],
    ["pass_|along", "relay", /library/],
    ["0..ran|ks", "n", /meaning from its name/],
  ]) await assert.rejects(rename(marked, name), complaint);
  await editor.replace("ring.msccl", "= input[r]", "= input[r");
  await assert.rejects(rename("for |r in", "rank"), /syntax error/);
});

check("formatting edits only the untidy lines, and leaves broken text alone", async (t) => {
  for (const ending of ["\n", "\r\n"]) {
    const tidy = RING.replaceAll("\n", ending);
    const editor = await startEditor(t, { "a.msccl": tidy.replace("    scratch ", "scratch  ").trimEnd() });
    await editor.open("a.msccl");
    const format = () => editor.ask("formatting", "a.msccl", undefined, { options: { tabSize: 8, insertSpaces: false } });
    const edits = await format();
    assert.deepEqual([editor.edited("a.msccl", edits), edits.length], [tidy, 2]);
    await editor.replace("a.msccl", "for r", "for");
    assert.equal(await format(), null);
  }
});

check("MSCCL XML is proved, and other XML is left alone", async (t) => {
  const race = readFileSync(new URL("../diagnostics/cases/race-missing-wait.xml", import.meta.url), "utf8");
  const editor = await startEditor(t, { "race.xml": race, "other.xml": "<project><algorithm/>" });
  await editor.open("race.xml");
  await editor.open("other.xml");
  const [fault] = await editor.diagnostics("race.xml", 1);
  assert.equal(fault.code, "msccl::race");
  assert.deepEqual(fault.relatedInformation.map((it) => it.location.range.start.line + 1).sort(), [5, 8]);
  assert.deepEqual(editor.published.filter((it) => it.uri.endsWith("other.xml")).flatMap((it) => it.diagnostics), []);
});

check("every question has an answer at every stage of typing", async (t) => {
  const editor = await startEditor(t, { "a.msccl": "\u{feff}", "parts/order.msccl": ORDER });
  await editor.open("a.msccl");
  for (const character of RING) {
    await editor.replace("a.msccl", editor.text("a.msccl"), editor.text("a.msccl") + character);
    const end = `${editor.text("a.msccl")}|`;
    await Promise.all(["completion", "hover", "definition"].map((method) => editor.ask(method, "a.msccl", end)));
  }
  await editor.hints("a.msccl");
  await assert.rejects(editor.connection.sendRequest("textDocument/unheardOf", {}), { code: -32601 });
  await assert.rejects(editor.ask("hover", "a.msccl"), { code: -32602 });
});
