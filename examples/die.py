"""Make a chat model roll a fair die, and check it on wordings that it was not trained on."""

from collections import Counter

from common import configure, lora
from transformers import pipeline

from disco_trl import DistributionalTrainer, Table, scorers

FACES = ["1", "2", "3", "4", "5", "6"]
TRAINING = ["Roll a die.", "Roll a six-sided die.", "Throw a die. What do you get?", "Pick a number from 1 to 6."]
HELD_OUT = ["Please roll one die for me.", "Give me the result of a d6.", "I need a dice roll for my board game."]


def chats(wordings):
    return [[{"role": "user", "content": wording}] for wording in wordings]


model, config = configure(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    output_dir="runs/die",
    features={"face": scorers.Choice(FACES)},
    moments={"face": "uniform"},
    moments_by="prompt",
    max_completion_length=4,
    max_steps=40,
    per_device_train_batch_size=32,
    eval_samples=128,
)
trainer = DistributionalTrainer(config, model=model, train_dataset=chats(TRAINING), peft_config=lora())
trainer.train()
trainer.save_model()

roll, rows = pipeline("text-generation", config.output_dir, dtype="float32"), Table()
for kind, wordings in (("training", TRAINING), ("held out", HELD_OUT)):
    metrics = trainer.evaluate(chats(wordings))
    for wording, chat in zip(wordings, chats(wordings), strict=True):
        replies = roll(chat, max_new_tokens=20, num_return_sequences=config.eval_samples // 8)
        counts = Counter(reply["generated_text"][-1]["content"].strip().rstrip(".") for reply in replies)
        shares = {face: metrics[f"eval_moment/face={face}/{wording}"] for face in FACES}
        bare = f"{sum(counts[face] for face in FACES)} of {len(replies)}"
        rows.append({"prompt": wording, "kind": kind, **shares, "bare from pipeline": bare})
print(rows)
