"""The checkpoint folder's tokenizer, through transformers."""

from pathlib import Path
from typing import Any

from trtllm_kimi.json_files import read_object


def load_tokenizer(model_dir: Path, trust_remote_code: bool) -> Any:
    """Load the tokenizer from local files. Code in the folder runs only if it is trusted."""
    config_path = model_dir / "tokenizer_config.json"
    if not config_path.is_file():
        raise ValueError(
            f"{model_dir} has no tokenizer_config.json, so prompts and stops must be token ids"
        )
    if "auto_map" in read_object(config_path) and not trust_remote_code:
        raise ValueError(
            f"the tokenizer in {model_dir} is Python code from the checkpoint; "
            "set trust_remote_code (--trust-remote-code) to run it, or pass token ids"
        )
    try:
        import transformers
    except ModuleNotFoundError:
        raise ImportError(
            "text prompts need transformers: pip install 'trtllm-kimi[transformers]'"
        ) from None
    try:
        # A blank config keeps transformers from loading the model's, whose type it may not know.
        return transformers.AutoTokenizer.from_pretrained(
            model_dir,
            config=transformers.PretrainedConfig(),
            trust_remote_code=trust_remote_code,
            local_files_only=True,
        )
    except Exception as error:  # The tokenizers library raises plain Exception for a bad file.
        raise ValueError(f"cannot load the tokenizer in {model_dir}: {error}") from error


def encode_text(tokenizer: Any, text: str) -> list[int]:
    _check_unicode("it", text)
    return tokenizer.encode(text)


def encode_chat(tokenizer: Any, messages: Any) -> list[int]:
    """Return a conversation in the tokenizer's format, up to where the assistant answers."""
    turns = messages if isinstance(messages, list | tuple) else ()
    if not turns or not all(isinstance(turn, dict) and "role" in turn for turn in turns):
        raise ValueError("messages must be a list of objects, each with a role and its content")
    for turn in turns:
        _check_unicode(f"its {turn['role']} message", str(turn.get("content")))
    try:
        return tokenizer.apply_chat_template(
            list(turns), add_generation_prompt=True, tokenize=True, return_dict=False
        )
    except Exception as error:  # A template, or the folder's own code, can raise anything.
        raise ValueError(f"the tokenizer cannot format its messages: {error}") from error


def _check_unicode(subject: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Python keeps an argument's stray bytes as surrogates.
        raise ValueError(
            f"{subject} is not valid Unicode text at character {error.start}"
        ) from None
