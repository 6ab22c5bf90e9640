"""A server under test, and a job as that server takes it."""

import json
from dataclasses import dataclass, field
from typing import Any

from pelton_cli.bench.workloads import Job

# After a space, each is one token in the tokenizers of the common families.
_WORDS = """
    the of and to in is that it was for on are as with they at be this from have or by one had not
    but what all were when we there can an your which their said if do will each about how up out
    them then she many some so these would other into has more her two like him see time could no
    make than first been its who now people my made over did down only way find use may water long
    little very after words called just where most know get through back much before go good new
    write our used me man too any day same right look think also around another came come work
    three word must because does part even place well such here take why things help put years
    different away again off went old number great tell men say small every found still between
    name should home big give air line set own under read last never us left end along while might
    next sound below saw something thought both few those always looked show large often together
    asked house world going want school important until form food keep children feet land side
    without boy once animals life enough took sometimes four head above kind began almost live page
    got earth need far hand high year mother light parts country father let night following picture
    being study second eyes soon times story boys since white days ever paper hard near sentence
    better best across during today others however sure means knew try told young miles sun ways
    thing whole hear example heard several change answer room sea against top turned learn point
""".split()  # noqa: SIM905


class BenchError(Exception):
    """The server refused a request, failed it, or could not be reached."""


class Refused(BenchError):
    """The server answered with an error's status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)  # so that it can be pickled
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True, slots=True)
class Target:
    url: str  # the base of OpenAI's routes, which mostly ends in /v1
    model: str
    timeout: float  # seconds for which a request may hear nothing
    grpc_address: str | None = None  # set: jobs go to TextService, unless they need HTTP
    api_key: str | None = field(default=None, repr=False)
    tls_ca: str | None = None
    prompts: str = "ids"  # or one word for each ID, as "text" or as a "chat"
    takes_extensions: bool = True  # fields that OpenAI's API lacks

    def request(self, job: Job, **more: Any) -> tuple[str, str]:
        """The URL and the body that ask for a job over HTTP."""
        body = {"model": self.model, **job.params, **more}
        if not self.takes_extensions:
            for name in ("ignore_eos", "top_k", "cache_salt"):
                body.pop(name, None)
        if schema := body.pop("json_schema", None):
            named = {"name": "records", "schema": json.loads(schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        if self.prompts != "chat" and "tools" not in body and not job.image:
            body["prompt"] = job.prompt_ids if self.prompts == "ids" else _text(job)
            return f"{self.url}/completions", json.dumps(body)
        image = {"type": "image_url", "image_url": {"url": job.image}}
        content = [image, {"type": "text", "text": _text(job)}] if job.image else _text(job)
        body["messages"] = [{"role": "user", "content": content}]
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        return f"{self.url}/chat/completions", json.dumps(body)


def _text(job: Job) -> str:
    return " ".join(_WORDS[id % len(_WORDS)] for id in job.prompt_ids)
