"""`transformers`' own generate(), as one padless batch."""

import time
from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.settings import Settings
from pelton_cli.bench.workloads import Job, Timing

QUICK_WORKLOADS = ("single", "chat8", "chat32", "prefill")  # the others take it minutes


def workloads(settings: Settings) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # cuDNN's attention plans anew for every key length, which would be most of what is timed.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = AutoConfig.from_pretrained(settings.checkpoint)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]

    def run(jobs: list[Job]) -> list[Timing]:
        prompts = torch.tensor([job.prompt_ids for job in jobs], device=device)
        mask = torch.ones_like(prompts)
        count = jobs[0].params["max_tokens"]
        sent = time.monotonic()
        outputs = model.generate(
            prompts, attention_mask=mask, max_new_tokens=count, do_sample=False, eos_token_id=None
        )[:, prompts.shape[1] :].cpu()
        ended = time.monotonic()
        return [Timing(sent, ended, ended, len(output)) for output in outputs]

    for workload in settings.workloads:
        if workload.name in QUICK_WORKLOADS:
            replace(settings, runs=1).measure("transformers", workload, run)
