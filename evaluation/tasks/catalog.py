"""The benchmarks that `--tasks` knows, each worded as lm-evaluation-harness words it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..choice_layouts import without_wikihow_tags
from ..questions import Question

Record = dict[str, Any]


class Task(NamedTuple):
    data_set: str  # on the hub, at a fixed revision
    files: list[str]  # that are scored
    question: Callable[[Record], Question]
    examples: str | None = None  # the file that few-shot examples are drawn from
    by_length: bool = False  # whether its usual score goes by likelihood for each character
    spare: int = 1  # examples that the harness draws beyond those it uses, which moves later draws
    heading: str = ""  # stands before a question and its examples, which then share its `subject`


def _hellaswag(record: Record) -> Question:
    scene = f"{record['activity_label']}: {record['ctx_a']} {record['ctx_b'].capitalize()}"
    endings = list(map(without_wikihow_tags, record["endings"]))
    return Question(without_wikihow_tags(scene), endings, int(record["label"]))


def _arc(record: Record) -> Question:
    answer = record["choices"]["label"].index(record["answerKey"])
    return Question(f"Question: {record['question']}\nAnswer:", record["choices"]["text"], answer)


def _piqa(record: Record) -> Question:
    solutions = [record["sol1"], record["sol2"]]
    return Question(f"Question: {record['goal']}\nAnswer:", solutions, int(record["label"]))


def _winogrande(record: Record) -> Question:
    before, after = record["sentence"].split("_", 1)
    openings = [before + record["option1"], before + record["option2"]]
    return Question("", openings, int(record["answer"]) - 1, after.strip())


def _lambada(record: Record) -> Question:
    passage, last_word = record["text"].rsplit(" ", 1)
    return Question(passage, [last_word], 0)


def _blimp(record: Record) -> Question:
    return Question("", [" " + record["sentence_good"], " " + record["sentence_bad"]], 0)


def _mmlu(record: Record) -> Question:
    listed = map("{}. {}".format, "ABCD", record["choices"])
    prompt = "\n".join([record["question"].strip(), *listed, "Answer:"])
    return Question(prompt, list("ABCD"), record["answer"])


_PART = "00000-of-00001.parquet"
_ARC = "allenai/ai2_arc@210d026faf9955653af8916fad021475a3f00453"
_BLIMP_PARADIGMS = """
    adjunct_island anaphor_gender_agreement anaphor_number_agreement animate_subject_passive
    animate_subject_trans causative complex_NP_island
    coordinate_structure_constraint_complex_left_branch
    coordinate_structure_constraint_object_extraction determiner_noun_agreement_1
    determiner_noun_agreement_2 determiner_noun_agreement_irregular_1
    determiner_noun_agreement_irregular_2 determiner_noun_agreement_with_adj_2
    determiner_noun_agreement_with_adj_irregular_1
    determiner_noun_agreement_with_adj_irregular_2 determiner_noun_agreement_with_adjective_1
    distractor_agreement_relational_noun distractor_agreement_relative_clause drop_argument
    ellipsis_n_bar_1 ellipsis_n_bar_2 existential_there_object_raising
    existential_there_quantifiers_1 existential_there_quantifiers_2
    existential_there_subject_raising expletive_it_object_raising inchoative intransitive
    irregular_past_participle_adjectives irregular_past_participle_verbs
    irregular_plural_subject_verb_agreement_1 irregular_plural_subject_verb_agreement_2
    left_branch_island_echo_question left_branch_island_simple_question
    matrix_question_npi_licensor_present npi_present_1 npi_present_2 only_npi_licensor_present
    only_npi_scope passive_1 passive_2 principle_A_c_command principle_A_case_1
    principle_A_case_2 principle_A_domain_1 principle_A_domain_2 principle_A_domain_3
    principle_A_reconstruction regular_plural_subject_verb_agreement_1
    regular_plural_subject_verb_agreement_2 sentential_negation_npi_licensor_present
    sentential_negation_npi_scope sentential_subject_island superlative_quantifiers_1
    superlative_quantifiers_2 tough_vs_raising_1 tough_vs_raising_2 transitive wh_island
    wh_questions_object_gap wh_questions_subject_gap wh_questions_subject_gap_long_distance
    wh_vs_that_no_gap wh_vs_that_no_gap_long_distance wh_vs_that_with_gap
    wh_vs_that_with_gap_long_distance
""".split()

TASKS = {
    "hellaswag": Task(
        "Rowan/hellaswag@218ec52e09a7e7462a5400043bb9a69a41d06b76",
        [f"data/validation-{_PART}"],
        _hellaswag,
        examples=f"data/train-{_PART}",
        by_length=True,
    ),
    "arc_easy": Task(
        _ARC, [f"ARC-Easy/test-{_PART}"], _arc, f"ARC-Easy/train-{_PART}", by_length=True, spare=0
    ),
    "arc_challenge": Task(
        _ARC,
        [f"ARC-Challenge/test-{_PART}"],
        _arc,
        f"ARC-Challenge/train-{_PART}",
        by_length=True,
        spare=0,
    ),
    "piqa": Task(
        "baber/piqa@142f6d7367fd9877f0fb3b5734ea6a545f54cdd1",
        ["piqa_validation.parquet"],
        _piqa,
        examples="piqa_train.parquet",
        by_length=True,
    ),
    "winogrande": Task(
        "allenai/winogrande@01e74176c63542e6b0bcb004dcdea22d94fb67b5",
        [f"winogrande_xl/validation-{_PART}"],
        _winogrande,
        examples=f"winogrande_xl/train-{_PART}",
    ),
    "lambada": Task(
        "EleutherAI/lambada_openai@900124bf3b8235c6daf21033af9948b3f07346c4",
        ["data/lambada_test.jsonl"],
        _lambada,
        examples="data/lambada_test.jsonl",
    ),
    "blimp": Task(
        "nyu-mll/blimp@877fba0801ffb7cbd8c39c1ff314a46f053f6036",
        [f"{paradigm}/train-{_PART}" for paradigm in _BLIMP_PARADIGMS],
        _blimp,
    ),
    "mmlu": Task(
        "cais/mmlu@c30699e8356da336a370243923dbaf21066bb9fe",
        [f"all/test-{_PART}"],
        _mmlu,
        examples=f"all/dev-{_PART}",
        spare=0,
        heading="The following are multiple choice questions (with answers) about {subject}.\n\n",
    ),
}
GROUPS = {"all": list(TASKS), "arc": ["arc_easy", "arc_challenge"], "lambada_openai": ["lambada"]}
