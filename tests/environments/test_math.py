import sys

import pytest

from tokengym import sdk
from tokengym.environments import GymnasiumEnv, Reply, check_environment
from tokengym.environments.math import checking
from tokengym.errors import EnvError, UsageError
from tokengym.testing import ScriptedEngine


@pytest.fixture
def outcome(start):
    async def outcome(answer, said):
        game = await start("math", {"problem": "What is it?", "answer": answer})
        await game.reply(Reply(said))
        return await game.session.finish([*game.opening.messages, Reply(said).to_message()])

    return outcome


@pytest.mark.parametrize(
    ("answer", "said", "reward"),
    [
        ("1/2", r"So \boxed{0.5}.", 1),
        (r"\frac{\sqrt{2}}{2}", r"\boxed{\frac{1}{\sqrt{2}}}", 1),
        ("She sells 48 + 24 = <<48+24=72>>72.\n#### 1,072", "The answer is 1072.", 1),
        (r"Add them, to get $\boxed{x^2+2x+1}$.", r"\boxed{(x+1)^2}", 1),
        (0, r"\boxed{0}", 1),
        (1e-05, r"\boxed{10^{-5}}", 1),
        ("4", r"\boxed{5}", 0),
        ("4", r"\boxed{3} or \boxed{4}", 0),
        ("4", "", 0),
    ],
)
async def test_answers_are_compared_by_value(outcome, answer, said, reward):
    scored = await outcome(answer, said)
    assert (scored.reward, scored.metrics, scored.notes) == (reward, {"correct": reward}, {})


async def test_a_hostile_answer_scores_nothing_and_harms_no_other(outcome, monkeypatch):
    monkeypatch.setattr(checking, "CPU_SECONDS", 1.0)
    scored = await outcome("4", r"\boxed{9^{9^{9^{9}}}}")
    assert scored.reward == 0 and "limits" in scored.notes["correct"]
    assert (await outcome("4", r"\boxed{2^2}")).reward == 1


async def test_a_reference_that_cannot_be_read_is_an_error_and_no_zero(outcome):
    with pytest.raises(EnvError, match="cannot read the task's answer"):
        await outcome("####", "4")


def reward_of(row, reply):
    env = GymnasiumEnv("math")
    env.reset(options={"task": {"problem": "What is it?"} | row})
    return env.step(reply)[1]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("6.2e21", [r"6.2 \times 10^{21}", "62E20"], [r"6.2 \times 10^{20}", "6.2"]),
        (r"3.2\times10^{-19}", ["3.2e-19", r"\frac{32}{10^{20}}"], ["7.5e-19", "0", r"\frac{33}{10^{20}}"]),
        (r"\frac{1}{2^{800}}", ["2^{-800}"], [r"\frac{1}{2^{801}}", "0"]),
        ("0.0000003x", [r"3 \cdot 10^{-7} x"], ["0.0000004x"]),
        ("2^{100}", ["4^{50}"], ["2^{100}+1", "1.2676506e30"]),
        (r"\frac13", ["0.333333", r"0.\overline{3}", r"1/3 \approx 0.3"], ["0.33", "0.333334"]),
        ("1234.56", ["1,234.56", "1234.561"], ["1234.6", "1234.57"]),
        (0.1 + 0.2, ["0.3"], ["0.30001"]),
        (r"\$32,\!348", ["32348", r"\$32{,}348", r"32348 \text{ dollars}"], ["32", "348, 32"]),
        ("31_7", ["31_{7}", "31"], ["31_9", "22"]),
        ("31", ["031", "31_{10}"], ["31_9", "31 t", r"31 \text{ million}", r"31 \text{ or more}", "31 1"]),
        (
            "12",
            [r"2\binom{4}{2}", "8(1.5)", r"(3)\sqrt{16}", r"\binom{4}{2}(2)"],
            ["(5)(7)", r"6\binom{4}{2}", "10(2.0)"],
        ),
        ("2t", [r"t \cdot 2"], ["2", "2T"]),
        (r"\pi r^2 h", [r"h r^{2} \pi"], [r"\pi r^2", r"\pi R^2 h"]),
        (r"5 \text{ cm}", ["5", "5 centimeters", r"5\,\mathrm{cm}"], [r"5 \text{ km}", "(2)(3)"]),
        (r"5 \mbox{ cm}^2", [r"5 \text{ square centimeters}"], [r"5 \text{ cm}^3", "5 cm"]),
        (r"2\mathbf{v}", ["2v"], ["2"]),
        ("4:30", [r"04:30 \text{ pm}"], ["2:15"]),
        ("x^2 + 1 = 0", ["2x^2 = -2"], ["x^2 + 2 = 0"]),
        ("31_7 + 1", ["1 + 31_7"], ["31_9 + 1"]),
        (r"30^\circ", ["30", r"30 \text{ degrees}"], [r"30\%"]),
        (r"62.5\%", ["62.5", "0.625", r"\frac58"], ["6.25", r"0.625\%"]),
        (r"1\frac{4}{5}", ["1.8", "1 4/5"], [r"\frac45", "14/5"]),
        (r"\frac{1}{1+i}", [r"\frac{1-i}{2}"], [r"\frac{1+i}{2}"]),
        ("1,-2", ["-2, 1", r"x = 1 \text{ or } x = -2", r"\{1, -2\}"], ["1", "1, -2, 3"]),
        (r"\frac{1 \pm \sqrt5}{2}", [r"\frac{1-\sqrt5}{2}, \frac{\sqrt5+1}{2}"], [r"\frac{1+\sqrt5}{2}"]),
        ("x=1, y=2", ["y=2, x=1", "(1, 2)"], ["x=2, y=1", "2, 1"]),
        ("(1,234)", [r"\left(1, 234\right)"], ["1234", "(234, 1)", "[1, 234]"]),
        ("(3,4]", [r"x \in (3, 4]", r"3 < x \le 4"], ["[3,4]", "3, 4"]),
        (r"(-\infty,2)\cup(3,\infty)", [r"x > 3 \text{ or } x < 2"], [r"(-\infty,2)"]),
        ("y = 2x + 3", ["3 + 2x", "2x - y + 3 = 0"], ["z = 2x + 3", "y = 2x"]),
        ("1", ["x = 1", "3 - 2 = 1"], ["x + y = 1", "x > 1"]),
        (r"\text{east}", ["East"], ["seat", r"\text{not east}"]),
        (r"\text{(C)}", ["C", r"\textbf{(C)}\ 12", "C. neon"], ["B", "C, D", "(C) or (D)", "C + 1", "(C) or 3", "12"]),
        (r"\textbf{(C)}\ 12", ["C", "12"], [r"\textbf{(B)}\ 12", "13"]),
        ("12", [r"\textbf{(C)}\ 12"], ["C"]),
    ],
)
def test_a_value_may_be_written_in_any_way_but_not_changed(answer, right, wrong):
    rewards = {said: reward_of({"answer": answer}, rf"\boxed{{{said}}}") for said in right + wrong}
    assert rewards == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        (r"I first got \boxed{5}. That was a slip; redoing it gives \boxed{7}.", 1),
        (r"I first got \boxed{7}, but it should be \boxed{5}.", 0),
        ("The final answer is $5$. I hope that holds.\n\nNo: \\[ \\boxed{7} \\]", 1),
        ("\\boxed{7}\n\n\\boxed{7.0}, in \\boxed{} as asked", 1),
        ("\\boxed{5}\n\n\\boxed{7}", 0),
        (r"It is \boxed{5}, or if I misread it, \boxed{7}", 0),
        (r"\boxed{7}, no, \boxed{5", 0),
        ("I tried 7, which did not work, so I give up.", 0),
        ("Perhaps we start from 7", 0),
        ("**Final answer:** 7 apples", 1),
        ("The answer is 5 or 7.", 0),
        ("The answer is not 7.", 0),
        ("Answer: 5\nAnswer: 7", 0),
        (rf"\boxed{{{'ab' * 400}+=7}}", 0),
        ("The answer is 7, because 3 + 4 = 7. This answer is correct.", 1),
        ("7", 1),
    ],
)
def test_only_the_final_answer_counts(reply, reward):
    assert reward_of({"answer": 7}, reply) == reward


def test_the_parts_of_an_answer_may_have_a_box_each():
    assert reward_of({"answer": "2, 5"}, r"The least is \boxed{2} and the greatest is \boxed{5}.") == 1
    assert reward_of({"answer": "2, 5"}, r"It is \boxed{2}. No, it is \boxed{5}.") == 0


@pytest.mark.parametrize(
    ("asked", "reply", "reward"),
    [
        ("What is 3 + 4?", "We add them. So she has 3 + 4 = 7 apples.", 1),
        ("What is 3 + 4?", "I tried 7, which did not work.", 0),
        ("What is 3 + 4?", "3 + 4 = 7\nA: 7", 1),
        ("What is 3 + 4?", "It is 5 or 7.", 0),
        ("What is 3 + 4? End with a line such as 'Answer: 7'.", "\\boxed{3} is the first.\nAnswer: 7", 1),
        ("What is 3 + 4? End with a line such as 'Answer: 7'.", "So she has 7 apples.", 0),
        (r"What is 3 + 4? Write it as in \boxed{7}.", r"What is 3 + 4? Write it as in \boxed{7}.", 0),
    ],
)
def test_a_rows_own_messages_say_how_to_answer(asked, reply, reward):
    assert reward_of({"prompt": [{"role": "user", "content": asked}], "answer": "7"}, reply) == reward


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"solution": ["Only $2$ is even."], "final_answer": ["$1$"]}, "1", "2"),
        ({"final_answer": ["100,200"], "is_multiple_answer": True}, "200, 100", "100200"),
        ({"final_answer": ["4.2"], "error": "1e-1"}, "4.25", "4.4"),
        ({"solution": r"A guess is \boxed{3}. It fails, so we get $\boxed 4$."}, "4", "3"),
        ({"solution": "We add 2 and 2.\nThe answer is: 4"}, "4", "2"),
        ({"answer": "She sold 72 clips in all."}, "72", "7"),
        ({"reward_model": {"ground_truth": ["1", "2"]}}, "2, 1", "2"),
    ],
)
def test_the_reference_is_the_rows_final_answer(row, right, wrong):
    assert [reward_of(row, rf"\boxed{{{said}}}") for said in (right, wrong)] == [1, 0]
    assert sdk.rollout("math", sdk.Policy.solver(), [{"problem": "What is it?"} | row])[0].reward == 1


def test_a_solution_that_marks_no_answer_is_an_error():
    with pytest.raises(EnvError, match="cannot read the task's answer"):
        reward_of({"solution": "The only even prime is 2, as any other is a multiple of $2$."}, r"\boxed{2}")


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["91", "97", "99"], "answer": 1},
        {"choices": [91, 97, 99], "answer": 97},
        {"choices": '["91", "97", "99"]', "answer": "b"},
        {"options": "A) 91 B) 97 C) 99", "Answer": "B"},
        {"options": ["A)91", "B)97", "C)99"], "correct": "B"},
        {"options": {"A": "91", "B": "97", "C": "99", "D": None}, "label": "B", "answer": None},
        {"options": [{"A": "91", "B": None}, {"A": None, "B": "97"}, {"C": "99"}], "expected_answer": "B"},
        {"choices": {"text": ["91", "97", "99"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"A": 91, "B": 97, "C": 99, "answer": "B"},
    ],
)
def test_choices_are_shown_and_picked_by_letter_or_by_value(row):
    (episode,) = sdk.rollout("math", sdk.Policy.solver(), [{"question": "Which is prime?"} | row])
    assert episode.reward == 1 and "prime?\n\nA. 91\nB. 97\nC. 99\n\nPut" in episode.messages[0]["content"]
    right, wrong = ["Answer: B", r"\boxed{97}", r"\boxed{\text{(B) } 97}"], [r"\boxed{1}", "Answer: A or B", "B) 91"]
    assert [reward_of(row, reply) for reply in right + wrong] == [1, 1, 1, 0, 0, 0]


def test_what_a_question_needs_is_shown_once():
    def shown(row):
        return GymnasiumEnv("math").reset(options={"task": row | {"answer": "A"}})[0][-1]["content"]

    choices = {"choices": ["2", "4"]}
    assert shown({"Body": "I have 2.", "Question": "How many?"}).startswith("I have 2.\n\nHow many?")
    assert shown({"question": "Which? (A) 2 (B) 4"} | choices).startswith("Which? (A) 2 (B) 4\n\nPut")
    assert shown({"prompt": [{"role": "user", "content": "2 or 4?"}]} | choices) == "2 or 4?\n\nA. 2\nB. 4"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": ["x", "y"], "answer": 2}, "not the letter, the text or the index"),
        ({"choices": ["1", "5"], "answer": "1"}, "text of choice A or the index of choice B"),
        ({"choices": "x or y", "answer": "A"}, "its choices must be"),
        ({"choices": ["x", "y"], "answer": "A", "responses_create_params": {"input": "Which?"}}, "could only guess"),
    ],
)
def test_choices_that_cannot_be_played_are_refused(row, message):
    with pytest.raises(UsageError, match=message):
        sdk.rollout("math", sdk.Policy.solver(), [{"question": "Which?"} | row])


def test_a_reply_that_was_cut_off_scores_nothing():
    policy, task = ScriptedEngine("4, or rather 5").policy(), [{"question": "2 + 2?", "answer": 4}]
    (episode,) = sdk.rollout("math", policy, task, max_tokens=1)
    assert (episode.reward, episode.messages[0]["content"]) == (0, "2 + 2?\n\nPut your final answer in \\boxed{}.")


@pytest.mark.filterwarnings("error")
def test_its_own_tasks_keep_the_contract_and_the_solver_gets_them_right():
    check_environment("math", tasks=1)
    assert {episode.reward for episode in sdk.rollout("math", sdk.Policy.solver(), 12, seed=0, concurrency=1)} == {1}


def test_a_missing_extra_is_named_before_any_episode(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[math\]"'):
        sdk.rollout("math", sdk.Policy.solver())


def test_a_number_among_choices_that_are_numbers_is_never_guessed_to_be_an_index():
    row = {"question": "What is 1 + 1?", "choices": [1, 2, 3, 4], "answer": 2}
    with pytest.raises(sdk.UsageError, match="may be the text of choice B or the index of choice C"):
        sdk.rollout("math", sdk.Policy.solver(), [row])
