"""A teacher's scores land on the right tokens, and its failures lose none."""

import pytest

from tests.support.scripted_engine import ScriptedEngine, wordle_script
from tests.support.tiny_vlms import picture, save_tiny_processor
from tests.support.tokenizers import HAZARD_TEMPLATE, NEMOTRON_MARKERS, hazard_tokenizer, small_backend, wrap
from tokengym import sdk
from tokengym.sdk.templates.tokenizer.processor import load_processor
from tokengym.sdk.types import Scores


def score_of(ids, place):
    """It depends on the token and on all before it, so a score in the wrong place is seen."""
    return -(hash(tuple(ids[: place + 1])) % 1000 + 1) / 100


class TeacherEngine(ScriptedEngine):
    def __init__(self, tokenizer=None):
        super().__init__(tokenizer or hazard_tokenizer(), [])
        self.asked, self.is_down = [], False

    async def require(self, feature):
        pass

    async def score(self, request):
        if self.is_down:
            raise sdk.EngineUnavailable("The teacher is down.")
        self.asked.append(request)
        logprobs = [score_of(request.token_ids, place) for place in range(request.start, len(request.token_ids))]
        top = [[id_] * request.top_k for id_ in request.token_ids[request.start :]] if request.top_k else []
        return Scores(logprobs, top, [[-1.0] * len(row) for row in top])


async def branching(episode):
    trunk = await episode.sample(episode.open([{"role": "user", "content": "Go."}]))
    for text in "Left.", "Right.":
        await episode.sample(trunk.then({"role": "user", "content": text}))
    await episode.sample(trunk.then({"role": "user", "content": "Aside."}), train=False)
    return 1.0


def student():
    return ScriptedEngine(hazard_tokenizer(), wordle_script())


def assert_scored(batch, top_k=0):
    for episode in batch:
        for turn in episode.turns:
            places = [(episode.segments[s.segment].token_ids, p) for s in turn.spans for p in range(s.start, s.end)]
            assert (turn.teacher.logprobs if turn.teacher else []) == [score_of(*place) for place in places]
            if top_k and places:
                assert turn.teacher.top_ids == [[ids[place]] * top_k for ids, place in places]


def test_each_trained_token_of_a_tree_is_scored_once_and_saved(tmp_path):
    engine, out = TeacherEngine(), tmp_path / "run.jsonl"
    options = {"agent": branching, "teacher": engine.policy(), "teacher_top_k": 2, "out": out}
    batch = sdk.rollout(None, student().policy(), [{}], **options)

    assert_scored(batch, top_k=2)
    assert sdk.load(out)[0].turns == batch[0].turns
    first, branch = engine.asked[-2:]
    assert (first.session, branch.start) == (branch.session, batch[0].turns[2].spans[0].start)


def test_an_outage_keeps_tokens_and_rewards_and_the_batch_is_scored_later():
    engine = TeacherEngine()
    engine.is_down, teacher = True, engine.policy(retries=0)
    batch = sdk.rollout("wordle", student().policy(), 2, seed=0, teacher=teacher)
    plain = sdk.rollout("wordle", student().policy(), 2, seed=0)

    assert [(e.reward, e.segments) for e in batch] == [(e.reward, e.segments) for e in plain]
    assert {e.notes["teacher_error"] for e in batch} == {"The teacher is down."}
    with pytest.raises(sdk.UsageError, match=r"teacher.score\(batch\). The teacher is down"):
        batch.to_torch()
    with pytest.raises(sdk.EngineUnavailable):
        teacher.score(batch, tokenizer=hazard_tokenizer())
    engine.is_down = False
    mended = teacher.score(batch, tokenizer=hazard_tokenizer())
    assert_scored(mended)
    assert ("teacher_error" in mended[0].notes, batch[0].turns[0].teacher) == (False, None)


def test_another_vocabulary_is_refused_before_any_episode():
    other = wrap(small_backend([*NEMOTRON_MARKERS, "<pad>"]), HAZARD_TEMPLATE, eos_token="<SPECIAL_12>")
    engine, teacher = student(), TeacherEngine(other).policy()
    with pytest.raises(sdk.UsageError, match="another vocabulary"):
        sdk.rollout("wordle", engine.policy(), 2, teacher=teacher)
    assert not engine.log
    with pytest.raises(sdk.UsageError, match="another vocabulary"):
        teacher.score(sdk.rollout("wordle", engine.policy()), tokenizer=hazard_tokenizer())


def test_what_cannot_teach_or_be_taught_is_refused():
    for policy, teacher, cause in [
        (student().policy(), sdk.Policy.solver(), "cannot be a teacher"),
        (sdk.Policy.solver(), TeacherEngine().policy(), "samples no tokens"),
        (student().policy(), "a name", "must be a Policy"),
    ]:
        with pytest.raises(sdk.UsageError, match=cause):
            sdk.rollout("wordle", policy, teacher=teacher)


def test_episodes_of_worker_processes_are_scored_too():
    assert_scored(sdk.rollout("wordle", student().policy(), 2, workers=1, teacher=TeacherEngine().policy()))


def test_a_run_does_not_resume_under_another_teacher(tmp_path):
    def play(teacher, **options):
        teacher = sdk.Policy(TeacherEngine(), model=teacher, tokenizer=hazard_tokenizer())
        return sdk.rollout("wordle", student().policy(), teacher=teacher, out=tmp_path / "run.jsonl", **options)

    assert play("large")[0].run.teacher == play("large", resume=True)[0].run.teacher == "large"
    with pytest.raises(sdk.UsageError, match="teacher was 'large' and is now 'larger'"):
        play("larger", resume=True)


def test_a_teacher_reads_images_with_its_own_processor(tmp_path):
    async def looking(episode):
        await episode.sample(episode.open([{"role": "user", "content": [{"type": "image", "image": picture(0)}]}]))
        return 1.0

    save_tiny_processor(tmp_path, "idefics3")
    engine = TeacherEngine(load_processor(tmp_path).tokenizer)
    engine.script = ["hello"]
    batch = sdk.rollout(None, sdk.Policy(engine, tokenizer=tmp_path), [{}], agent=looking)
    sdk.Policy(engine, tokenizer=tmp_path, processor_options={"image_mean": [0.1] * 3}).score(batch)
    assert engine.asked[-1].vision.image_processor["image_mean"] == [0.1] * 3
    with pytest.raises(sdk.UsageError, match="the same `processor_options`"):
        sdk.Policy(engine, tokenizer=tmp_path, processor_options={"do_image_splitting": True}).score(batch)
