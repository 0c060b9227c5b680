"""Openings of film reviews, of mixed length, for the sentiment examples."""

import itertools
import random

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_LEADS = ("", "Honestly, ", "I saw it last night, and ", "After two hours in the dark, I can say that ")
_SUBJECTS = ("the film", "this movie", "the acting", "the plot", "the ending", "the script", "the cast", "the sequel")
_VERBS = ("is", "was", "felt", "seems", "made me", "turned out")


def openings():
    texts = [f"{lead}{subject} {verb}" for lead, subject, verb in itertools.product(_LEADS, _SUBJECTS, _VERBS)]
    random.Random(0).shuffle(texts)
    return [text[0].upper() + text[1:] for text in texts]
