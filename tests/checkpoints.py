"""Small random checkpoints in the real layout, saved by transformers with no download."""

import json
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from benchmarks.checkpoint import make_checkpoint, save_weights

SPECIAL_TOKENS = ("<|pad|>", "<|start|>", "<|end|>")
START_ID, END_ID = 1, 2
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# Sizes that every backend takes, the GPU's included.
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": START_ID,
    "eos_token_id": END_ID,
}
_LEARNT_BUFFERS = ("layer_scalar", "correction_bias")
_CORPUS = (
    "The quick brown fox jumps over the lazy dog, and what is the capital of France? "
    "A water wheel turns one, two, three, four times while the river runs through its buckets. "
    'user: hello assistant: {"name": "value", "ok": true, "items": [10, 25, null, false]} '
    "Every request ends exactly once, with its whole result or a status that says why.\n\n"
    "def main():\n    return print('café 日本語 🌵')\n"
)


def save_checkpoint(
    folder, architecture="llama", *, dtype=torch.bfloat16, seed=0, max_shard_size="5GB", **config
):
    """Saves a model and its tokenizer. `config` overrides TINY, in the names of config.json."""
    folder = Path(folder)
    config = config if "text_config" in config else TINY | config
    settings = transformers.AutoConfig.for_model(architecture, **deepcopy(config))
    model = _model_class(settings).from_config(settings, dtype=torch.float32)
    _randomize(model, torch.Generator().manual_seed(seed))
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    save_tokenizer(folder, settings.get_text_config().vocab_size)
    return folder


def save_shape(folder, shape):
    """One of the benchmark's shapes, with its random weights in a file that transformers reads."""
    save_tokenizer(folder, shape.spec.vocab_size)
    make_checkpoint(folder, shape, folder / "tokenizer.json")
    save_weights(folder)
    return folder


def load_reference(folder, dtype=torch.float32):
    transformers.logging.disable_progress_bar()
    model_class = _model_class(transformers.AutoConfig.from_pretrained(folder))
    return model_class.from_pretrained(folder, dtype=dtype, use_kernels=False).eval()


def _model_class(settings):
    if hasattr(settings, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def save_tokenizer(folder, vocab_size):
    """A byte-level BPE of `vocab_size` tokens (259 or more) that adds a start token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    start, end = SPECIAL_TOKENS[START_ID], SPECIAL_TOKENS[END_ID]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, START_ID)]
    )
    content = json.loads(tokenizer.to_str())
    vocabulary = content["model"]["vocab"]  # the corpus is too short to fill it
    vocabulary |= {f"Z{token}": token for token in range(len(vocabulary), vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": start,
        "eos_token": end,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@torch.no_grad()
def _randomize(model, generator):
    """Keeps activations near unit size, with attention sharp enough that positions matter."""
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):  # of a clipped matrix: about a tenth is cut off
            size = 1.3 + torch.rand((), generator=generator)
            buffer.copy_(size if name.endswith("max") else -size)
        elif name.endswith(("std_bias", "std_scale")):
            buffer.copy_(1 + 5 * torch.rand(buffer.shape, generator=generator))
    buffers = [each for each in model.named_buffers() if each[0].endswith(_LEARNT_BUFFERS)]
    for name, parameter in [*model.named_parameters(), *buffers]:
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("sinks"):
            parameter.copy_(3 + 2 * noise)
        elif name.endswith("A_log"):  # so that a state remembers from a few tokens to hundreds
            parameter.copy_(torch.linspace(-5, -1, len(noise)))
        elif name.endswith("correction_bias"):
            parameter.copy_(0.15 * noise)
        elif "norm" in name or name.endswith(("scale", "scalar", ".D")):
            parameter.add_(0.25 * noise)  # it starts at 1, or at 0 if it scales by 1 + w
        elif name.endswith(("ln_q.weight", "ln_pre.weight", "ln1.weight", "ln2.weight")):
            parameter.add_(0.25 * noise)
        elif parameter.dim() > 3:  # a filter for patches
            parameter.copy_(noise / parameter[0].numel() ** 0.5)
        elif name.endswith(
            ("pos_embed.weight", "position_embedding.weight", "embedding_table", "pos_embedding")
        ) or name.endswith("bias"):
            parameter.copy_(0.5 * noise)
        else:
            gain = (
                1.5
                if any(part in name for part in ("q_proj", "k_proj", "qkv_proj", "lm_head"))
                else 1.0
            )
            parameter.copy_(gain * noise / parameter.shape[-1] ** 0.5)
