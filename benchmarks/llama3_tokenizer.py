"""Make the Llama 3 tokenizer.json from the vocabulary in Meta's `llama-models` package."""

import argparse
from importlib.resources import files
from pathlib import Path

from llama_models.llama3.tokenizer import Tokenizer
from tokenizers import processors
from transformers.convert_slow_tokenizer import TikTokenConverter

START = "<|begin_of_text|>"


def write_tokenizer(path: Path) -> None:
    vocabulary = str(files("llama_models") / "llama3" / "tokenizer.model")
    original = Tokenizer(Path(vocabulary))
    converter = TikTokenConverter(  # type: ignore[no-untyped-call]
        vocabulary, pattern=original.pat_str, extra_special_tokens=list(original.special_tokens)
    )
    tokenizer = converter.converted()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{START} $A", special_tokens=[(START, original.special_tokens[START])]
    )
    tokenizer.save(str(path), pretty=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the file to write")
    write_tokenizer(parser.parse_args().output)
