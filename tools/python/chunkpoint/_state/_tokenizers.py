"""Tokenizers and processors of transformers in the state, as the files of their save_pretrained.

Writing those takes far longer than a save's stall, so they are kept until the object changes."""

from __future__ import annotations

import tempfile
import weakref
from pathlib import Path
from typing import Any

from .._engine import _files
from .._engine._tensors import by_class, derives

_BASES = (
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    ("transformers.processing_utils", "ProcessorMixin"),
    ("transformers.feature_extraction_utils", "FeatureExtractionMixin"),
    ("transformers.image_processing_base", "ImageProcessingMixin"),
    ("transformers.video_processing_utils", "BaseVideoProcessor"),
)
_LONGEST_SETTING = 1000  # anything longer is a vocabulary, which changes only by growing
_written: dict[int, tuple[Any, dict[str, bytes]]] = {}  # by id: some of them cannot be hashed


@by_class
def is_tokenizer(kind: type) -> bool:
    return any(derives(kind, module, name) for module, name in _BASES)


def _fingerprint(value: Any) -> Any:
    if is_tokenizer(type(value)):
        added = getattr(value, "added_tokens_decoder", ())
        own = {name: _fingerprint(each) for name, each in vars(value).items()}
        return own, {number: str(added[number]) for number in added}
    if isinstance(value, (dict, list, tuple, set)):
        return repr(value) if len(value) <= _LONGEST_SETTING else len(value)
    return value if isinstance(value, (str, int, float)) else id(value)


def files_of(tokenizer: Any) -> dict[str, bytes]:
    key = id(tokenizer)
    if key not in _written or _written[key][0] != _fingerprint(tokenizer):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            files = {name: path.read_bytes() for name, path in _files.listing(Path(folder)).items()}
        if key not in _written:
            weakref.finalize(tokenizer, _written.pop, key)
        _written[key] = (_fingerprint(tokenizer), files)
    return _written[key][1]
