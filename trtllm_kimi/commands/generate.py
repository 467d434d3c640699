"""`trtllm-kimi generate`."""

import argparse
import functools
import json
import os
import re
import reprlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trtllm_kimi import LLM, KvCacheConfig, RequestOutput, SamplingParams
from trtllm_kimi.commands.prompt_file import Record, read_prompts
from trtllm_kimi.executor.prompts import PromptError, make_requests, wants_text
from trtllm_kimi.executor.settings import LlmArgs
from trtllm_kimi.executor.tokenizer import load_tokenizer
from trtllm_kimi.model.config import read_config


def _token_ids(text: str) -> list[int]:
    inside = text.strip().removeprefix("[").removesuffix("]")  # Two lists must not merge into one.
    try:
        return [int(word) for word in re.findall(r"[^\s,]+", inside)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected ids such as 1,2,3, got {text!r}") from None


# Flag -> the field that it sets, which also gives its help and its default, and its type.
_FLAGS: dict[str, tuple[type[BaseModel], str, Any]] = {
    "--max-tokens": (SamplingParams, "max_tokens", int),
    "--temperature": (SamplingParams, "temperature", float),
    "--top-p": (SamplingParams, "top_p", float),
    "--top-k": (SamplingParams, "top_k", int),
    "--seed": (SamplingParams, "seed", int),
    "--stop-token-ids": (SamplingParams, "stop_token_ids", _token_ids),
    "--stop": (SamplingParams, "stop", list),
    "--end-id": (SamplingParams, "end_id", int),
    "--min-tokens": (SamplingParams, "min_tokens", int),
    "--ignore-eos": (SamplingParams, "ignore_eos", bool),
    "--device": (LlmArgs, "device", str),
    "--dtype": (LlmArgs, "dtype", str),
    "--max-batch-size": (LlmArgs, "max_batch_size", int),
    "--max-num-tokens": (LlmArgs, "max_num_tokens", int),
    "--max-seq-len": (LlmArgs, "max_seq_len", int),
    "--trust-remote-code": (LlmArgs, "trust_remote_code", bool),
    "--kv-cache-dtype": (KvCacheConfig, "dtype", str),
    "--kv-cache-tokens": (KvCacheConfig, "max_tokens", int),
    "--enable-block-reuse": (KvCacheConfig, "enable_block_reuse", bool),
}
_ACTIONS = {bool: "store_true", list: "append"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_dir", type=Path, metavar="MODEL_DIR", help="A Hugging Face folder.")
    prompts = parser.add_argument_group("prompts (repeat and mix freely)")
    for flag, kind, metavar, summary in (
        ("--prompt", str, "TEXT", "Text, for the folder's tokenizer."),
        ("--token-ids", _token_ids, "IDS", "Ids, such as 1,2,3."),
        ("--prompt-file", Path, "FILE", "JSON Lines with prompts, ids or messages; - is stdin."),
    ):
        prompts.add_argument(
            flag, dest="sources", action="append", type=kind, metavar=metavar, help=summary
        )
    for flag, (owner, name, kind) in _FLAGS.items():
        field = owner.model_fields[name]
        default = f" Default: {field.default}." if type(field.default) in (int, str) else ""
        how: dict[str, Any] = {"action": _ACTIONS[kind]} if kind in _ACTIONS else {"type": kind}
        parser.add_argument(flag, default=None, help=f"{field.description}{default}", **how)
    parser.add_argument("--max-draft-len", type=int, help="Speculate with this many n-gram drafts.")
    parser.add_argument("--eager", action="store_true", help="Capture no CUDA graphs.")
    parser.add_argument("--json", action="store_true", help="Print a JSON object for each prompt.")


def run(args: argparse.Namespace) -> int:
    if not args.sources:
        raise ValueError("no prompt: give --prompt, --token-ids or --prompt-file")
    records = _read_records(args.sources, SamplingParams(**_fields(args, SamplingParams)))
    prompts, params = [r.prompt for r in records], [r.params for r in records]
    settings = _fields(args, LlmArgs)
    # As dictionaries, so that an error says whose `dtype` or `max_tokens` it is about.
    settings["kv_cache_config"] = _fields(args, KvCacheConfig)
    if args.max_draft_len is not None:
        settings["speculative_config"] = {"max_draft_len": args.max_draft_len}
    if args.eager:
        settings["cuda_graph_config"] = None
    model_dir = Path(os.path.expanduser(args.model_dir))
    try:
        _check_prompts(model_dir, LlmArgs(**settings), prompts, params)
        results = LLM(model_dir, **settings).generate(prompts, params)
    except PromptError as error:
        raise ValueError(f"{records[error.index].where}: {error.reason}") from None
    for record, result in zip(records, results, strict=True):
        print(_format(record, result, args.json))
    return 0


def _read_records(sources: list[Any], params: SamplingParams) -> list[Record]:
    records = []
    for source in sources:
        if isinstance(source, Path):
            records += read_prompts(source, params)
        else:
            flag = "--prompt" if isinstance(source, str) else "--token-ids"
            records.append(Record(source, f"{flag} {reprlib.repr(source)}", params))
    return records


def _check_prompts(
    model_dir: Path, settings: LlmArgs, prompts: list[Any], params: list[SamplingParams]
) -> None:
    """Refuse a bad prompt now, and not after minutes of loading."""
    tokenizer = functools.partial(load_tokenizer, model_dir, settings.trust_remote_code)
    config = read_config(model_dir)
    make_requests(prompts, params, config, settings.max_seq_len, tokenizer)


def _fields(args: argparse.Namespace, owner: type[BaseModel]) -> dict[str, Any]:
    """Return the fields of `owner` that the command line sets."""
    values = {
        name: getattr(args, flag[2:].replace("-", "_"))
        for flag, (model, name, _) in _FLAGS.items()
        if model is owner
    }
    return {name: value for name, value in values.items() if value is not None}


def _format(record: Record, result: RequestOutput, as_json: bool) -> str:
    completion = result.outputs[0]
    if as_json:
        names = ("token_ids", "text", "finish_reason", "stop_reason")
        label = {} if record.id is None else {"id": record.id}
        return json.dumps(label | {name: getattr(completion, name) for name in names})
    if wants_text(record.prompt, record.params):
        return completion.text
    return ",".join(map(str, completion.token_ids))
