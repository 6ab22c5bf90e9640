import re
import shlex

import pytest

from pelton_cli.options import vllm_flags
from pelton_cli.options.parsing import UsageError, command_parser, parse
from tests.calls import fetch
from tests.server import Server


def serve(line):
    return parse(["serve", *shlex.split(line)])


@pytest.mark.parametrize(
    ("theirs", "ours", "notes"),
    [
        (
            "Qwen/Qwen3-8B --max-model-len 32k --enable-auto-tool-choice --tool-call-parser hermes",
            "--model Qwen/Qwen3-8B --max-context 32000",
            ["--enable-auto-tool-choice is not needed", "--tool-call-parser is not needed"],
        ),
        (
            "a/b --dtype auto --api-key k --port 8000 --host 0.0.0.0 --max-model-len=8K",
            "--model a/b --api-key k --host 0.0.0.0 --max-context 8192",
            ["--port 8000 is taken as --http-port"],
        ),
        (
            "--trust-remote-code a/b -tp 4 --gpu-memory-utilization 0.95 --port 8080",
            "--model a/b --tensor-parallel 4 --memory-fraction 0.95 --port 8080",
            ["no code from a checkpoint", "that the weights leave free", "use --http-port 8080"],
        ),
        ("--port 8001 --model a/b", "--port 8001 --model a/b", ["OpenAI's routes are on 8000"]),
        (
            "a/b --tokenizer_mode mistral --config_format mistral --load_format mistral --seed 1",
            "--model a/b",
            ["--tokenizer-mode", "--config-format", "--load-format", "--seed"],
        ),
        (
            "a/b -q fp8 --kv-cache-dtype fp8_e4m3 --max-num-seqs 8 --max-num-batched-tokens 2K "
            "--enforce-eager --no-enable-prefix-caching --served-model-name m --max-model-len -1",
            "--model a/b --quantize fp8 --kv-dtype fp8 --max-running 8 --step-tokens 2048 "
            "--no-graphs --no-prefix-cache --served-name m",
            ["--quantization is taken as --quantize"],
        ),
        *(
            (
                f"a/b --speculative-config '{config}'",
                f"--model a/b --speculate {drafter}",
                ["only its method or model counts"],
            )
            for config, drafter in [
                ('{"method": "qwen3_next_mtp"}', "mtp"),
                ('{"method": "eagle3", "model": "c/d"}', "c/d"),
                ('{"method": "dflash", "model": "c/d", "num_speculative_tokens": 15}', "c/d"),
                ('{"method": "mtp", "model": "c/d-assistant"}', "c/d-assistant"),
            ]
        ),
        (
            """a/b --speculative-config '{"method": "ngram", "num_speculative_tokens": 5}'""",
            "--model a/b --speculate ngram",
            ["only its method or model counts"],
        ),
        (
            """a/b --allowed-origins '["http://a", "http://b/"]'""",
            "--model a/b --cors-origins http://a,http://b",
            [],
        ),
        (
            """a/b --enable-lora --lora-modules x=1 y=2,3 '{"name": "z", "path": "4"}' -tp 2""",
            "--model a/b --lora x=1 --lora y=2,3,z=4 --tensor-parallel 2",
            ["--enable-lora is not needed"],
        ),
        (
            "a/b --quantization awq_marlin --limit-mm-per-prompt.image 0 --mm-encoder-tp-mode data",
            "--model a/b",
            ["read from config.json", "no memory is set aside", "one back end"],
        ),
        (
            "a/b --allowed-media-domains a.example B.example --max-num-seqs 2",
            "--model a/b --allowed-media-domains a.example,b.example --max-running 2",
            [],
        ),
        (
            "a/b --logprobs-mode processed_logprobs",
            "--model a/b --default-logprobs after-temperature",
            ["only temperature applies"],
        ),
        (
            "a/b --served-model-name one two --workers 1",
            "--model a/b --served-name one,two --workers 1",
            [],
        ),
        ("--served-model-name one a/b", "--model a/b --served-name one", []),
        ("a/b --revision v2", "--model a/b@v2 --served-name a/b", []),
    ],
)
def test_a_command_of_vllm_means_one_of_pelton(theirs, ours, notes, capsys):
    expected = serve(ours)
    assert len(capsys.readouterr().err.splitlines()) == ours.count("--port")
    found = serve(theirs)
    assert vars(found) | {"named_model": None, "revision": None} == vars(expected)
    lines = capsys.readouterr().err.splitlines()
    assert all(note in line for note, line in zip(notes, lines, strict=True))


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("a/b --quantization bitsandbytes", "drop it"),
        ("a/b --dtype half", "auto, bfloat16, float32"),
        ("a/b --data-parallel-size 4", "a server for each replica"),
        ("a/b --load-format dummy", "--random-weights"),
        ("""a/b --rope-scaling '{"rope_type": "yarn"}'""", "config.json"),
        ("""a/b --speculative-config '{"method": "eagle", "model": "c/d"}'""", "--speculate ngram"),
        ("a/b --speculative-config [", "--speculate ngram"),
        ("a/b --default-chat-template-kwargs []", "is not a JSON object"),
        ("""a/b --override-generation-config '{"top_q":1}'""", "'top_q' cannot be set: use temp"),
        ("""a/b --override-generation-config '{"top_k":1.5}'""", "top_k must be a whole number"),
        (
            """a/b --override-generation-config '{"top_p":2}'""",
            "top_p must be a number from 0 to 1",
        ),
        ("a/b --max-model-len --seed 1", "--max-model-len needs a value"),
        ("a/b --max-model-lenn 5", "did you mean --max-context?"),
        ("--max_contxt=5", "did you mean --max-context?"),
        ("a/b --model c/d", "one model"),
        (". --revision v2", "is a folder"),
    ],
)
def test_any_other_says_what_to_change(line, cure):
    with pytest.raises(UsageError, match=re.escape(cure)):
        serve(line)


def test_the_table_follows_the_options():
    options = command_parser("serve").options
    assert not vllm_flags.FLAGS.keys() & options.keys(), "pelton has this flag now: drop its row"
    for entry in vllm_flags.FLAGS.values():
        assert not isinstance(entry, vllm_flags.Alias) or entry.option in options


@pytest.mark.slow
def test_a_server_starts_from_one_and_logs_at_its_level(tiny_folder):
    flags = ["--max-model-len", 512, "--served-model-name", "other", "--enable-auto-tool-choice"]
    with Server(tiny_folder, *flags, "--device", "cpu", "--log-level", "WARNING").ready() as server:
        [model] = fetch(server, "/v1/models").json["data"]
        assert (model["id"], model["max_model_len"]) == ("other", 512)
        assert fetch(server, "/v1/completions", {"prompt": "hi"}).status == 200
        assert server.stop() == 0 and " info " not in server.output
