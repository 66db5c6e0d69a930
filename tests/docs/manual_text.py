"""The texts, tokens and tokenizer that the manual's page on text uses."""

import json

import numpy as np


def write_text_files(root):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["</s>", "once", "upon", "a", "time"]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (root / "my-tokenizer").mkdir()
    tokenizer.save(str(root / "my-tokenizer" / "tokenizer.json"))
    (root / "my-tokenizer" / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    (root / "stories.jsonl").write_text(f"{json.dumps({'text': 'once upon a time'})}\n" * 100)
    (root / "web").mkdir()
    np.arange(1000, dtype=np.uint16).tofile(root / "web" / "0.bin")
