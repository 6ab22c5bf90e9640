"""A wrong drafter changes no output, so its logits are compared with its own library's."""

import json
from copy import deepcopy
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import load_reference
from tests.engine.drafters.rows import DRAFTERS, FAVOURITES, drafted_rows, save_pair
from tests.engine.reference import greedy, make_engine, random_prompt

pytestmark = pytest.mark.slow
DRAFTS = 3


def hidden_states(target, tokens):
    return target(torch.tensor([tokens]), output_hidden_states=True).hidden_states


def adopt(model, tensors, may_lack=()):
    """The library must have a place for every tensor, and lack no other."""
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    assert not unexpected and not [name for name in missing if not name.startswith(may_lack)]
    return model.float().eval()


def small_model(target, folder):
    """pelton shows it each token one position early."""
    model = load_reference(folder)
    return lambda known, drafts: model(torch.tensor([known[1:] + drafts[:-1]])).logits[0, -DRAFTS:]


def mtp(target, folder):
    from speculators.convert.mtp.converter import MTP_EXACT_REMAP, MTP_PREFIX_REMAP
    from speculators.models.mtp.model_definitions import mtp_model_classes

    config, tensors, text = target.config.get_text_config(), {}, target.get_decoder()
    config._attn_implementation = "sdpa"
    for name, tensor in load_file(Path(target.name_or_path, "model.safetensors")).items():
        name = MTP_EXACT_REMAP.get(name, name)
        for prefix, meaning in MTP_PREFIX_REMAP:
            name = name.replace(prefix, meaning)
        if name.startswith("mtp"):
            tensors[name.removeprefix("mtp_layers.0.")] = tensor
    layer = adopt(mtp_model_classes[config.model_type].first_layer_class(config, 0), tensors)

    def logits(known, drafts):
        hidden = hidden_states(target, known[:-1])[-1]
        for depth in range(DRAFTS):
            embeddings = text.embed_tokens(torch.tensor([known[1:] + drafts[:depth]]))
            positions = torch.arange(hidden.shape[1]).expand(3, 1, -1)
            turns = text.rotary_emb(hidden, positions)
            result = layer(hidden, embeddings, position_embeddings=turns)
            hidden = torch.cat([hidden, result[:, -1:]], dim=1)
        return target.lm_head(hidden[0, -DRAFTS:])

    return logits


def nemotron_mtp(target, folder):
    """No library runs this head on a CPU, so it is put together from transformers' layers."""
    stored, types = (
        load_file(Path(target.name_or_path, "model.safetensors")),
        target.config.layer_types,
    )
    own = {name.removeprefix("mtp.layers."): each.float() for name, each in stored.items()}
    layers = torch.nn.ModuleList(
        deepcopy(target.model.layers[types.index(kind)]) for kind in ("full_attention", "moe")
    )
    layers.load_state_dict({name: own[name] for name in layers.state_dict()})

    def normed(x, name):
        return torch.rms_norm(
            x, x.shape[-1:], own[f"{name}.weight"], target.config.layer_norm_epsilon
        )

    def logits(known, drafts):
        hidden = target.model(torch.tensor([known[:-1]])).last_hidden_state
        for depth in range(DRAFTS):
            embeddings = target.model.embeddings(torch.tensor([known[1:] + drafts[:depth]]))
            both = torch.cat([normed(embeddings, "0.enorm"), normed(hidden, "0.hnorm")], dim=2)
            result = normed(
                layers[1](layers[0](both @ own["0.eh_proj.weight"].T)), "1.final_layernorm"
            )
            hidden = torch.cat([hidden, result[:, -1:]], dim=1)
        return target.lm_head(hidden[0, -DRAFTS:])

    return logits


def speculators_model(target, folder, settings, tensors):
    """With the embedding and the vocabulary that training takes from the target."""
    from speculators import SpeculatorModel, SpeculatorModelConfig

    verifier = {"name_or_path": None, "architectures": []}
    about = {"proposal_methods": [{"proposal_type": "greedy"}], "default_proposal_method": "greedy"}
    about |= {"algorithm": settings["speculators_model_type"], "verifier": verifier}
    config = SpeculatorModelConfig.from_dict(settings | {"speculators_config": about})
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.registered_model_class_from_config(config)(config)
    tensors = {"embed_tokens.weight": target.get_input_embeddings().weight} | tensors
    return adopt(model, tensors, may_lack=("verifier_", "t2d"))


def in_whole_vocabulary(model, logits):
    if model.d2t is None:
        return logits
    whole = torch.full((len(logits), model.verifier_vocab_size), -torch.inf)
    return whole.index_copy(1, model.d2t + torch.arange(len(model.d2t)), logits)


def eagle3(target, folder, midlayer=False):
    settings = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    if midlayer:
        renamed = {name.replace("layers.0.", "midlayer."): each for name, each in tensors.items()}
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(renamed | {"t2d": torch.ones(512, dtype=torch.bool)}, folder / "renamed")
        (folder / "renamed").replace(folder / "model.safetensors")
        settings = {
            "speculators_model_type": "eagle3",
            "draft_vocab_size": settings.pop("draft_vocab_size"),
            "transformer_layer_config": settings,
            "eagle_aux_hidden_state_layer_ids": [2, 4, 5],  # the default for 8 layers
        }
    model = speculators_model(target, folder, settings, tensors)
    if not midlayer:
        model.save_pretrained(folder)

    def logits(known, drafts):
        """Training's pass d gives, at each position, the logits of its draft d."""
        tokens, passes = known + drafts, []
        states = hidden_states(target, tokens[:-1])
        hidden = torch.cat([states[index] for index in model.target_layer_ids], dim=-1)
        inputs = torch.tensor([tokens[1:]])
        with model.lm_head.register_forward_hook(lambda *call: passes.append(call[-1])):
            model(hidden, inputs, torch.zeros_like(inputs), ttt_steps=DRAFTS)
        return in_whole_vocabulary(model, torch.stack([p[0, len(known) - 2] for p in passes]))

    return logits


def dflash_of_speculators(target, folder):
    settings = json.loads((folder / "config.json").read_text())
    model = speculators_model(target, folder, settings, load_file(folder / "model.safetensors"))
    model.save_pretrained(folder)

    def logits(known, drafts):
        tokens = known + [0] * model.block_size
        states, inputs = hidden_states(target, tokens), torch.tensor([tokens])
        hidden = torch.cat([states[index] for index in model.target_layer_ids], dim=-1)
        is_anchor = torch.arange(len(tokens))[None] == len(known) - 1
        documents = torch.zeros_like(inputs)
        found = model._backbone_forward(
            hidden, inputs, is_anchor, states[-1], documents, max_anchors=1
        )
        return in_whole_vocabulary(model, found[1][0, 1:])

    return logits


def dflash(target, folder):
    from dflash import model as library

    config = transformers.Qwen3Config.from_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors = {
        name.replace("_codebook", "_codebook.weight"): each for name, each in tensors.items()
    }
    model = adopt(getattr(library, config.architectures[0])(config), tensors)
    model.save_pretrained(folder)

    def logits(known, drafts):
        block = torch.tensor([[known[-1], *[model.mask_token_id] * DRAFTS]])
        scale = config.dflash_config.get("input_embedding_scale", 1)
        states = hidden_states(target, known[:-1])
        hidden = model(
            position_ids=torch.arange(len(known) + DRAFTS)[None],
            noise_embedding=library._raw_input_embeddings(target, block, scale),
            target_hidden=library.extract_context_feature(states, model.target_layer_ids),
        )[:, 1:]
        found = model.compute_logits(hidden, target.lm_head)
        if not hasattr(model, "candidate_selector"):
            return found[0]
        # Each row is a block of one, after the draft that pelton chose.
        previous = torch.tensor([known[-1], *drafts[:-1]])
        by_row = hidden.transpose(0, 1), found.transpose(0, 1)
        _, candidates, chances = model.candidate_selector.select(*by_row, previous, 1.0)
        return torch.full_like(found[0], -torch.inf).scatter(
            1, candidates[:, 0], chances[:, 0].log()
        )

    return logits


def assistant(target, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    window = model.config.text_config.sliding_window

    def logits(known, drafts):
        asked = {"output_hidden_states": True, "return_shared_kv_states": True}
        found = target(torch.tensor([known[:-1]]), **asked)
        hidden, kv, rows = found.hidden_states[-1][:, -1:], dict(found.shared_kv_states), []
        # As the target's own cache would hold them.
        kv["sliding_attention"] = [each[:, :, -window:] for each in kv["sliding_attention"]]
        for token in [known[-1], *drafts[:-1]]:
            embedding = target.get_input_embeddings()(torch.tensor([[token]]))
            both, position = torch.cat([embedding, hidden], -1), torch.tensor([[len(known) - 1]])
            result = model(inputs_embeds=both, position_ids=position, shared_kv_states=kv)
            hidden = result.last_hidden_state
            rows.append(result.logits[0, 0])
        if model.masked_embedding:  # it gives the other tokens one low logit
            rows = [row.masked_fill(row == row.min(), -torch.inf) for row in rows]
        return torch.stack(rows)

    return logits


REFERENCES = {
    "assistant": assistant,
    "assistant-clusters": assistant,
    "mtp": mtp,
    "mtp-moe": mtp,
    "mtp-nemotron": nemotron_mtp,
    "eagle3": eagle3,
    "eagle3-deep": eagle3,
    "eagle3-midlayer": partial(eagle3, midlayer=True),
    "dflash": dflash,
    "dflash-windows": dflash,
    "dflash-hybrid": dflash,
    "dflash-speculators": dflash_of_speculators,
    "dflash2": dflash,
    "small-model": small_model,
}


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
@pytest.mark.parametrize("name", DRAFTERS)
def test_a_drafters_logits_match_its_librarys(name, tmp_path):
    """After a chunked prompt, and after steps that keep any number of drafts."""
    target, drafter = save_pair(tmp_path, name)
    reference = REFERENCES[name](load_reference(target), drafter and Path(drafter))
    engine = make_engine(target, speculate=drafter, draft_tokens=DRAFTS, step_tokens=16)
    prompt, params = random_prompt(37), greedy(40, temperature=1, logit_bias=FAVOURITES)
    with drafted_rows(engine) as rows:
        [completion] = engine.generate([prompt], params)
    tokens, firsts = prompt + completion.token_ids, [position for position, *_ in rows[::DRAFTS]]
    assert len({later - first for first, later in pairwise(firsts)}) > 2
    for index, first in enumerate(firsts[:-1]):
        positions, found, drafts = zip(*rows[DRAFTS * index : DRAFTS * (index + 1)], strict=True)
        assert positions == tuple(range(first, first + DRAFTS))
        expected = reference(tokens[:first], list(drafts)).log_softmax(1)
        torch.testing.assert_close(torch.stack(found).log_softmax(1), expected, atol=2e-3, rtol=0)
