"""Let a small language model answer a question while its keys and values live in a paged fp8 cache.

    pip install torch transformers
    python examples/paged_cache.py

Each step quantises the new token into its slot with one call, and reads the conversation back with another. The
weights (270 MB) come from Hugging Face. It uses an NVIDIA GPU if there is one, which takes restride's CUDA extra.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.cache_utils import Cache, DynamicLayer

import restride as rs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France, and what is it known for?"
PAGES, PAGE_TOKENS, NEW_TOKENS = 32, 16, 32
LAYOUT = "flashinfer.HND"


class Pool:
    """One layer's keys or values: pages of codes, and a scale for each slot and head."""

    def __init__(self, heads, depth, device):
        self.codes = torch.zeros(PAGES, heads, PAGE_TOKENS, depth, dtype=torch.float8_e4m3fn, device=device)
        self.scales = torch.ones(PAGES * PAGE_TOKENS, heads, device=device)

    def append(self, states, slots):
        """Store new states in the last of a conversation's slots, and return all of its states."""
        new = slots[-states.shape[2] :]
        _, quant = rs.quantize(
            states,
            "BHTD",
            LAYOUT,
            block={"T": 1, "H": 1},
            out=self.codes,
            scales=self.scales,
            out_index={"T": new},
        )
        stored = rs.Format(LAYOUT, quant=quant)
        return rs.convert(self.codes, stored, "BHTD", dtype=states.dtype, index={"T": slots})


class PagedLayer(DynamicLayer):
    """What transformers asks of a layer's cache."""

    def __init__(self, config, slots):
        super().__init__()
        self.pools = [Pool(config.num_key_value_heads, config.head_dim, slots.device) for _ in range(2)]
        self.slots, self.length = slots, 0

    def update(self, key_states, value_states, *args, **kwargs):
        self.length += key_states.shape[2]
        keys, values = self.pools
        used = self.slots[: self.length]
        return keys.append(key_states, used), values.append(value_states, used)

    def get_seq_length(self):
        return self.length


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    start = prompt["input_ids"].shape[1]

    # In a busy engine, the pages that a conversation gets lie all over the cache.
    pages = torch.randperm(PAGES, generator=torch.Generator().manual_seed(0))
    slots = (pages[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten().to(device)
    layers = [PagedLayer(model.config, slots) for _ in range(model.config.num_hidden_layers)]
    tokens = model.generate(**prompt, cache=Cache(layers), max_new_tokens=NEW_TOKENS, do_sample=False)
    rs.check_ids()
    print(tokenizer.decode(tokens[0, start:], skip_special_tokens=True))

    with torch.no_grad():
        exact = model(tokens).logits[0, start - 1 : -1].argmax(-1)
    pools = [pool for layer in layers for pool in layer.pools]
    nbytes = sum(pool.codes.nbytes + pool.scales.nbytes for pool in pools) // len(slots)
    halves = sum(2 * pool.codes.numel() for pool in pools) // len(slots)
    print(f"A token takes {nbytes:,} bytes of the cache, and would take {halves:,} in float16.")
    print(
        f"{int((exact == tokens[0, start:]).sum())} of {len(exact)} tokens are those that float32 would choose."
    )


if __name__ == "__main__":
    main()
