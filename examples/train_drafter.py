"""Trains an EAGLE-3 drafter for a chat model that has none, on text that the model writes itself.

    python examples/train_drafter.py HuggingFaceTB/SmolLM2-135M-Instruct build/drafter
    pelton serve --model HuggingFaceTB/SmolLM2-135M-Instruct --speculate build/drafter

It needs `pip install speculators`, whose model and loss it uses.
"""

import argparse
import gc
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from pelton_engine.engine import Engine, SamplingParams
from pelton_engine.options import EngineOptions

DRAFTS = 3  # passes that training unrolls
PACKED_TOKENS = 2048  # in one update
Batch = dict[str, Tensor]


def write_chats(model: str, count: int) -> list[list[int]]:
    """The model plays the user too, by going on from where the template opens a user's turn.

    A drafter does best on the traffic that it was trained on, so use real prompts if there are any.
    """
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    engine = Engine(EngineOptions(model=model, max_context=1024, speculate="off"))
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False)
    opening = tokenizer.encode(chat.partition("\0")[0], add_special_tokens=False)
    asking = [SamplingParams(max_tokens=96, temperature=0.9, seed=seed) for seed in range(count)]
    questions = [each.token_ids for each in engine.generate([opening] * count, asking)]
    texts = tokenizer.batch_decode(questions, skip_special_tokens=True)
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    replies = engine.generate(prompts, SamplingParams(max_tokens=256, temperature=0.5))
    return [prompt + reply.token_ids for prompt, reply in zip(prompts, replies, strict=True)]


def new_drafter(target: Any, chats: list[list[int]], vocabulary: int) -> Any:
    """One layer like the target's. Its head is the target's, for the commonest tokens."""
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    others = ("head_dim", "vocab_size", "max_position_embeddings", "rms_norm_eps")
    layer = LlamaConfig(**{name: getattr(target.config, name) for name in (*sizes, *others)})
    layer.num_hidden_layers, layer._attn_implementation = 1, "eager"
    layers = target.config.num_hidden_layers
    about = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DRAFTS)],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_config(target.config, target.name_or_path),
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=vocabulary,
        eagle_aux_hidden_state_layer_ids=[2, layers // 2, layers - 1],
        fc_norm=True,
        norm_output=True,
        speculators_config=about,
    )
    counts = torch.tensor([token for chat in chats for token in chat]).bincount(
        None, layer.vocab_size
    )
    kept = counts.topk(vocabulary).indices.sort().values
    drafter = Eagle3DraftModel(config)
    is_kept = torch.zeros(layer.vocab_size, dtype=torch.bool).index_fill(0, kept, True)
    drafter.load_vocab_mappings(is_kept, kept - torch.arange(vocabulary))
    drafter.embed_tokens.load_state_dict(target.get_input_embeddings().state_dict())
    for head in (drafter.lm_head, drafter.verifier_lm_head):
        head.load_state_dict({"weight": target.lm_head.weight[kept]})
    drafter.norm.load_state_dict(target.model.norm.state_dict())
    drafter.verifier_norm = torch.nn.Identity()  # transformers' last hidden state has had it
    return drafter.to(target.device)


@torch.no_grad()
def read_chats(target: Any, layers: list[int], chats: list[list[int]]) -> Iterator[Batch]:
    """For each chat: a row has the hidden states of one token, and takes the next token."""
    chats = sorted(chats, key=len)
    for first in range(0, len(chats), 32):
        some = chats[first : first + 32]
        padded = [chat + [0] * (len(some[-1]) - len(chat)) for chat in some]
        tokens = torch.tensor(padded, device=target.device)
        states = target.model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        hidden = torch.cat([states[layer] for layer in layers], dim=-1)
        for index, length in enumerate(map(len, some)):
            yield {
                "hidden_states": hidden[index, : length - 1],
                "input_ids": tokens[index, 1:length],
                "verifier_last_hidden_states": states[-1][index, 1:length],
                "position_ids": torch.arange(1, length, device=target.device),
            }


def packed(examples: list[Batch]) -> Iterator[Batch]:
    """Chats back to back, in a new order. `document_ids` keeps them apart."""
    group: list[Batch] = []
    for example in random.sample(examples, len(examples)):
        group.append(example)
        if sum(len(each["input_ids"]) for each in group) >= PACKED_TOKENS:
            batch = {key: torch.cat([each[key] for each in group])[None] for key in example}
            yield batch | {"document_ids": (batch["position_ids"] == 1).cumsum(1)}
            group = []


def train(drafter: Any, examples: list[Batch], epochs: int) -> None:
    updates = epochs * sum(len(each["input_ids"]) for each in examples) // PACKED_TOKENS
    learnt = [parameter for parameter in drafter.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(learnt, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, updates + 1, pct_start=0.05, cycle_momentum=False
    )
    divergence = resolve_loss_config("kl_div", "eager")
    for epoch in range(epochs):
        for batch in packed(examples):
            with torch.autocast(drafter.device.type, torch.bfloat16):
                _, loss, _ = drafter(**batch, ttt_steps=DRAFTS, loss_config=divergence)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(learnt, 1.0)
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a folder or a Hugging Face name")
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--chats", type=int, default=4000, help="their hidden states stay in memory"
    )
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--vocabulary", type=int, default=8192, help="the tokens that it can draft")
    args = parser.parse_args()

    chats = write_chats(args.model, args.chats)
    print(f"{len(chats):,} chats of {sum(map(len, chats)):,} tokens", flush=True)
    gc.collect()  # so that the engine's KV cache is freed
    target = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    target.to("cuda" if torch.cuda.is_available() else "cpu")
    drafter = new_drafter(target, chats, args.vocabulary)
    train(drafter, list(read_chats(target, drafter.target_layer_ids, chats)), args.epochs)
    drafter.to(torch.bfloat16).save_pretrained(args.output)


if __name__ == "__main__":
    with torch.compiler.set_stance("force_eager"):  # every batch has another length
        main()
