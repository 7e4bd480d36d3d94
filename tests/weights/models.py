"""Small random models, and their logits in each loader."""

from pathlib import Path
from unittest import mock

import numpy as np

from tests.support.backends import need
from tests.weights.oracles import library

TOKENS = [[1, 17, 5, 99, 42, 7, 63, 2]]
SIZES = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "vocab_size": 128,
}  # fmt: skip
_PARTICULARS = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64},
    "mixtral": {"num_local_experts": 4},
    "phimoe": {"num_local_experts": 4},
    "opt": {"word_embed_proj_dim": 64, "ffn_dim": 256},
}


def _transformers():
    # It imports this if it is installed.
    library("bitsandbytes")
    library("accelerate")
    return need("transformers")


def _auto_class(model_type):
    transformers = _transformers()
    is_visual = model_type == "llava"
    return transformers.AutoModelForImageTextToText if is_visual else transformers.AutoModelForCausalLM


def write_random_model(model_type="llama", dtype="bfloat16", folder="in"):
    """In several shards."""
    torch, settings = need("torch"), SIZES | _PARTICULARS.get(model_type, {})
    if model_type == "llava":
        vision = SIZES | {"image_size": 16, "patch_size": 8}
        settings = {"text_config": settings, "vision_config": vision}
    torch.manual_seed(0)
    config = _transformers().AutoConfig.for_model(model_type, **settings)
    model = _auto_class(model_type).from_config(config, dtype=getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="300KB")
    _write_tokenizer(folder)


def _write_tokenizer(folder):
    """GPTQModel loads no model without one."""
    tokenizers, words = need("tokenizers"), {str(number): number for number in range(SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    special = {"pad_token": "0", "bos_token": "1", "eos_token": "2"}
    _transformers().PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def logits_of(model):
    torch = need("torch")
    with torch.no_grad():
        return model(torch.tensor(TOKENS)).logits.float().numpy()


def loaded(folder, **options):
    """With no tensor missing or left over."""
    model_type = _transformers().AutoConfig.from_pretrained(folder).model_type
    # It would otherwise want kernels from the hub, and beside a GPU would quantise FP8's activations too.
    options |= {"output_loading_info": True, "use_kernels": False}
    with mock.patch("torch.cuda.is_available", return_value=False):
        model, faults = _auto_class(model_type).from_pretrained(folder, **options)
    assert not any(faults.values()), faults
    return model


def in_transformers(folder):
    return logits_of(loaded(folder))


def in_mlx(folder):
    mx, (model, _) = library("mlx.core"), library("mlx_lm.utils").load_model(Path(folder))
    return np.array(model(mx.array(TOKENS)).astype(mx.float32))
