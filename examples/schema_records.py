"""Records that all fit a JSON Schema, with declared shares for one field, and no training."""

import argparse
import json
from collections import Counter
from pathlib import Path

from disco_trl import SMC, Target, scorers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output_dir", default="runs/schema-records")
parser.add_argument("--records", type=int, default=10)
parser.add_argument("--max_tvd", type=float, default=None)
options = parser.parse_args()

SHARES = {"cat": 0.5, "dog": 0.3, "bird": 0.2}
SCHEMA = {
    "type": "object",
    "properties": {
        "animal": {"enum": list(SHARES)},
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{2,9}$"},
        "age": {"type": "integer", "minimum": 1, "maximum": 20},
    },
    "required": ["animal", "name", "age"],
    "additionalProperties": False,
}
ASK = {"role": "user", "content": "Invent a cat, dog or bird, as JSON."}
SHOWN = ['{"animal": "bird", "name": "Kiwi", "age": 2}', '{"animal": "dog", "name": "Bruno", "age": 7}']
chat = [turn for record in SHOWN for turn in (ASK, {"role": "assistant", "content": record})] + [ASK]

target = Target(
    options.model,
    features={"animal": scorers.Field("animal")},
    moments={"animal": SHARES},
    constraints=scorers.Grammar(json_schema=SCHEMA),
    max_completion_length=28,
)
samples = SMC(target).sample(options.records, [chat], max_tvd=options.max_tvd, quota=True, seed=0)

records = [json.loads(completion[0]["content"]) for completion in samples.completions]
Path(options.output_dir).mkdir(parents=True, exist_ok=True)
Path(options.output_dir, "pets.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
print(*records[:5], Counter(record["animal"] for record in records), sep="\n")
print(f"{len(records)} records from {samples.diagnostics['drawn']} particles")
