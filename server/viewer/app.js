// Brings the page up to date with its address and with the server: after each move, and every second.
// Each part redraws only what has changed, so that nothing moves under the reader.

import { NO_EPISODE, WHOLE_LIST, go, link, settle, state, watchAddress } from "./address.js";
import { drawComparison, forgetComparison } from "./compare.js";
import { $, count, fill, fixed, h, pairs, percent, say, titleOf } from "./dom.js";
import "./keys.js";
import { clearList, drawList, isSearching } from "./list.js";
import { clearOtherEpisode, drawEpisode } from "./pane.js";
import { drawTraining, isCounting } from "./training.js";

const POLL_MILLISECONDS = 1000;
const WHILE_LOADING_MILLISECONDS = 300;
const WHILE_SEARCHING_MILLISECONDS = 20;

let drawing, timer;
let runs = [];
let summary = {};
let drawnPage;

// How far each of the overview's pages was scrolled, so that Back returns to the same place.
const scrolled = new Map();
let scrollingPage;

const page = () => JSON.stringify([state.file, state.against, state.task]);

// A newer call cancels the older, so a slow reply never replaces a later one.
async function update({ poll = false } = {}) {
  clearTimeout(timer);
  drawing?.abort();
  const { signal } = (drawing = new AbortController());
  let [busy, isFailing] = [0, false];
  try {
    const started = performance.now();
    if (poll || !runs.some(({ name }) => name === state.file)) runs = await get(signal, "runs");
    busy = performance.now() - started; // A large folder takes long to list, so it is asked less often.
    say($("problem"), await draw((path, query) => get(signal, path, query), poll));
  } catch (error) {
    if (signal.aborted) return;
    say($("problem"), error.message);
    if (drawnPage !== page()) clearRun();
    clearOtherEpisode();
    isFailing = true;
  }
  const isUnfinished = !isFailing && (document.body.matches(".overview") ? isCounting() : isSearching());
  const pause = isUnfinished
    ? WHILE_SEARCHING_MILLISECONDS
    : summary.loading
      ? WHILE_LOADING_MILLISECONDS
      : POLL_MILLISECONDS;
  timer = setTimeout(update, Math.max(pause, 5 * busy), { poll: true });
}

async function get(signal, path, query = {}) {
  const given = Object.entries({ file: state.file, ...query }).filter(([, value]) => value !== "");
  const response = await fetch(`api/${path}?${new URLSearchParams(given)}`, { signal }).catch(() => {
    throw new Error("The viewer's server does not answer. Run `tokengym view` again.");
  });
  if (response.status >= 500) throw new Error("The viewer's server failed on this. Its terminal says why.");
  const body = await response.json();
  if (!response.ok) throw new Error(body.error ?? "The address holds a setting that the viewer does not know.");
  return body;
}

// Gives what is wrong with a run that can still be shown, and throws where it cannot.
async function draw(get, poll) {
  const run = chooseRun();
  drawRuns(run);
  if (drawnPage !== page()) clearRun();
  if (!run && state.file) throw new Error(`The run “${state.file}” is gone, or was never in this folder.`);
  if (!run) return void fill($("overview"), h("p.empty", "There is no run here yet. The first will open by itself."));
  if (isTraining(run)) {
    if (run.problem) throw new Error(run.problem);
    return restoringScroll(await drawTraining(get, stepsOf(run.name)));
  }
  if (state.against) {
    const first = runs.find(({ name }) => name === state.against);
    if (!first) throw new Error(`The run “${state.against}” is gone, or was never in this folder.`);
    return restoringScroll(await drawComparison(get, first, run));
  }
  if (poll || !summary.version) summary = await get("summary");
  drawSummary(summary);
  await drawList(get, summary);
  await drawEpisode(get, summary, run, runs);
  return summary.problem && summary.problem + (summary.count ? " The episodes before it are shown." : "");
}

const isTraining = ({ name }) => name.endsWith("/");
const stepsOf = (name) =>
  runs.filter(({ training }) => training === name).sort((a, b) => a.step - b.step || a.phase.localeCompare(b.phase));

// Passes on `problem`, once a page that was just drawn is scrolled as the reader left it.
function restoringScroll(problem) {
  if (scrollingPage === page()) return problem;
  scrollingPage = page();
  for (const scroller of [$("overview"), ...$("overview").querySelectorAll(".scroll")]) {
    scroller.scrollTo(...(scrolled.get(scrollingPage + scroller.className) ?? [0, 0]));
  }
  return problem;
}

function chooseRun() {
  const run =
    runs.find(({ name }) => name === state.file) ??
    runs.find(({ run_id }) => run_id === state.run) ?? // Its file was renamed, moved or zipped.
    (state.file || state.run ? undefined : runs.find(({ problem, training }) => !problem && !training));
  const chosen = run ?? (state.file ? undefined : runs[0]);
  if (chosen && chosen.name !== state.file) settle({ file: chosen.name });
  return chosen;
}

function drawRuns(run) {
  const option = (each, text) => h("option", { value: each.name }, text + (each.problem ? ` ⚠ ${each.problem}` : ""));
  const entry = (each) => {
    if (!isTraining(each)) return option(each, each.name);
    const options = stepsOf(each.name).map((saved) => option(saved, each.name.replace("./", "") + titleOf(saved)));
    return h("optgroup", { label: titleOf(each) }, option(each, `${titleOf(each)} curves`), options);
  };
  // By name, since runs that are being written take turns at being the newest.
  const listed = runs
    .filter(({ training }) => !training)
    .sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  fill(
    $("file"),
    run ? [] : h("option", { value: state.file, disabled: "" }, state.file || "No run yet"),
    listed.map(entry),
  );
  if ($("file").value !== state.file) $("file").value = state.file;
  const others = run?.training ? stepsOf(run.training) : listed.filter((each) => !isTraining(each));
  fill(
    $("against"),
    h("option", { value: "" }, "Compare…"),
    others.filter((each) => each !== run).map((each) => option(each, titleOf(each))),
  );
  if ($("against").value !== state.against) $("against").value = state.against;
  $("against").disabled = $("against").length < 2;
  $("curves").hidden = !run?.training;
  $("curves").href = link({
    file: run?.training ?? "",
    search: state.within === "task" ? "" : state.search,
    within: state.within.replace("task", "all"),
  });
  document.body.classList.toggle("overview", run ? isTraining(run) || state.against !== "" : !state.file);
  document.title = run ? `${titleOf(run)} – tokengym` : "tokengym";
}

function clearRun() {
  [summary, drawnPage, scrollingPage] = [{}, page(), undefined];
  for (const id of ["summary", "overview"]) fill($(id));
  clearList();
  clearOtherEpisode();
}

function drawSummary({ loading, count: lines, further_seats, report, step }) {
  const interval = (estimate, format) =>
    estimate && [
      format(estimate.mean),
      estimate.low !== null &&
        h("span.dim", { title: "95% interval" }, ` [${format(estimate.low)}, ${format(estimate.high)}]`),
      estimate.left_out > 0 && h("span.bad", ` (${count(estimate.left_out)} not scored)`),
    ];
  const facts = report && [
    ["reward", interval(report.reward, fixed)],
    ...Object.entries(report.seats).map(([seat, { reward }]) => [`seat ${seat}`, interval(reward, fixed)]),
    ["win rate", interval(report.win_rate, percent)],
    ["errors", count(report.errors)],
    // A step's records name the model that the run started from, which is not the one that played.
    ["model", !step && report.models.map((name) => name.split("/").at(-1)).join(", ")],
  ];
  const episodes = lines - further_seats;
  const remark = loading && !report ? " so far…" : step?.played > episodes ? `, a sample of ${count(step.played)}` : "";
  const place = step && [step.phase === "train" ? "training step" : "validation at step", count(step.step)];
  fill($("summary"), pairs([place ?? [], ["episodes", count(episodes) + remark], ...(facts ?? [])]));
}

$("file").onchange = () => go({ ...NO_EPISODE, start: WHOLE_LIST.start, file: $("file").value, against: "", task: "" });
$("against").onchange = () => (forgetComparison(), go({ against: $("against").value, task: "", part: "" }));
$("overview").addEventListener(
  "scroll",
  ({ target }) =>
    scrollingPage && scrolled.set(scrollingPage + target.className, [target.scrollLeft, target.scrollTop]),
  true,
);
watchAddress(update);
update();
