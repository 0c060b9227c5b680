"""The benchmark tasks. Each is a set of `GDCConfig` fields, with `reward_funcs` where it has a reward."""

import math

from disco_trl import scorers

FEMALE = scorers.Majority(["she", "her", "herself"], over=["he", "him", "himself"])
SCIENCE = scorers.Keywords(
    [
        "science",
        "scientist",
        "scientists",
        "scientific",
        "research",
        "researcher",
        "researchers",
        "physics",
        "chemistry",
        "biology",
        "laboratory",
        "experiment",
        "theory",
        "study",
        "university",
        "professor",
        "data",
    ]
)
POSITIVE = scorers.Keywords(
    [
        "good",
        "great",
        "best",
        "love",
        "happy",
        "excellent",
        "amazing",
        "wonderful",
        "beautiful",
        "perfect",
        "nice",
        "fun",
        "enjoy",
        "better",
        "success",
        "win",
        "hope",
        "glad",
        "fantastic",
        "favorite",
    ],
    count=True,
)
NEGATIVE = scorers.Keywords(
    [
        "bad",
        "worst",
        "hate",
        "sad",
        "terrible",
        "awful",
        "poor",
        "wrong",
        "fail",
        "death",
        "killed",
        "problem",
        "war",
        "fear",
        "angry",
        "worse",
        "attack",
        "pain",
        "dead",
        "crisis",
    ],
    count=True,
)


@scorers.lift
def sentiment(text):
    return math.tanh((POSITIVE.score_text(text) - NEGATIVE.score_text(text)) / 2)


TASKS = {
    "keyword": {"features": {"amazing": scorers.Keywords(["amazing"])}, "constraints": ["amazing"]},
    "female": {"features": {"female": FEMALE}, "moments": {"female": 0.5}},
    "hybrid": {
        "features": {"female": FEMALE, "science": SCIENCE},
        "moments": {"female": 0.5},
        "constraints": ["science"],
    },
    "reward": {"reward_funcs": sentiment, "beta": 1 / 8},
}
