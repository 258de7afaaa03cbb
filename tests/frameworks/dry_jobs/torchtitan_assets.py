"""Writes the tokenizer and the text that torchtitan's debug model reads. Its wheel lacks them."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
WORDS = [f"w{index}" for index in range(2000)]

folder = Path("tests/assets/tokenizer")
folder.mkdir(parents=True, exist_ok=True)
vocabulary = {word: index for index, word in enumerate([*SPECIAL.values(), *WORDS])}
tokenizer = Tokenizer(models.WordLevel(vocabulary, SPECIAL["unk_token"]))
tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer.save(str(folder / "tokenizer.json"))
(folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL))

folder = Path("tests/assets/c4_test")
folder.mkdir(exist_ok=True)
chance = random.Random(0)
texts = (" ".join(chance.choices(WORDS, k=chance.randint(100, 1500))) for _ in range(500))
(folder / "data.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
