"""Writes a model with the sizes of a published one and random weights, for the comparisons to time.

Example: python bench/train/published_shapes.py lfm2-350m --tokenizer SmolLM2-135M-Instruct --out lfm2
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def sizes(vocab: int, layers: int, width: int, heads: int, kv_heads: int, ffn: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "lfm2-350m": {"model_type": "lfm2", **sizes(65536, 16, 1024, 16, 8, 6656), "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        **sizes(248320, 24, 1024, 8, 2, 3584),
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b": {  # 3 of its 48 layers
        "model_type": "qwen3_moe",
        **sizes(151936, 3, 2048, 32, 4, 6144),
        "head_dim": 128,
        "norm_topk_prob": True,
    },
    "gemma-4-e2b": {  # 10 of its 35 layers, of which half share keys and values where 20 do
        "model_type": "gemma4_text",
        **sizes(262144, 10, 1536, 8, 1, 6144),
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2,
        "num_kv_shared_layers": 5,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--tokenizer", type=Path, required=True, help="any folder with a smaller one and a template")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[options.shape])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(options.out)
    AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(options.out)


if __name__ == "__main__":
    main()
