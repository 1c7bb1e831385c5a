"""Small models of the newer families and kinds of RoPE, with unusual settings, for transformers to make."""

import transformers as hf

# transformers keeps the padding token's row from its gradient.
NO_IDS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.5}


def yarn(**more):
    return {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 32, **more}


def longrope(count, original=32):
    short, long = [1 + 0.1 * i for i in range(count)], [1.5 + 0.7 * i for i in range(count)]
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
    }


def newer_families(sizes):
    """Those whose names end in -odd are beyond llama.cpp. A text of 60 tokens passes every window."""
    sizes = sizes | NO_IDS | {"num_hidden_layers": 4}
    head = sizes["hidden_size"] // sizes["num_attention_heads"]
    long = sizes | {"max_position_embeddings": 128}
    plain = {"rope_type": "default", "rope_theta": 200.0}
    alternating = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2}
    irregular = {"sliding_window": 7, "layer_types": ["full_attention", *["sliding_attention"] * 3]}
    hybrid = sizes | GRANITE | {"layer_types": ["attention"] * 4, "num_local_experts": 0, "mamba_n_heads": 4}
    return {
        "llama-linear": hf.LlamaConfig(**sizes, rope_parameters={"rope_type": "linear", "factor": 3.0}),
        "llama-yarn": hf.LlamaConfig(**long, rope_parameters=yarn()),
        "llama-yarn-tuned": hf.LlamaConfig(
            **long, rope_parameters=yarn(beta_fast=4.0, beta_slow=0.5, truncate=False, attention_factor=1.3)
        ),
        "llama-dynamic-odd": hf.LlamaConfig(
            **sizes,
            max_position_embeddings=32,
            rope_parameters={"rope_type": "dynamic", "factor": 4.0},
            hidden_act="gelu_pytorch_tanh",
        ),
        "ministral-odd": hf.MinistralConfig(**sizes, **irregular, head_dim=head, hidden_act="relu2"),
        "qwen3-yarn": hf.Qwen3Config(**long, head_dim=32, rope_parameters=yarn()),
        "gemma3": hf.Gemma3TextConfig(
            **sizes,
            **alternating,
            head_dim=32,
            query_pre_attn_scalar=32,
            final_logit_softcapping=3.0,
            rope_parameters={
                "full_attention": {"rope_type": "linear", "factor": 8.0},
                "sliding_attention": dict(plain),
            },
        ),
        "gemma3-odd": hf.Gemma3TextConfig(
            **long,
            **irregular,
            head_dim=20,
            query_pre_attn_scalar=7,
            attention_bias=True,
            tie_word_embeddings=False,
            rope_parameters={"full_attention": dict(plain), "sliding_attention": yarn()},
        ),
        "granite": hf.GraniteConfig(**sizes, **GRANITE, attention_bias=True, mlp_bias=True),
        "granite4": hf.GraniteMoeHybridConfig(
            **hybrid, shared_intermediate_size=64, position_embedding_type="rope", tie_word_embeddings=True
        ),
        "granite4-odd": hf.GraniteMoeHybridConfig(**hybrid, shared_intermediate_size=40, attention_bias=True),
        "smollm3": hf.SmolLM3Config(**sizes),
        "smollm3-odd": hf.SmolLM3Config(
            **sizes, no_rope_layers=[0, 1, 0, 1], use_sliding_window=True, sliding_window=7, mlp_bias=True
        ),
        "phi3": hf.Phi3Config(**sizes, sliding_window=40),
        "phi4-mini": hf.Phi3Config(
            **long,
            original_max_position_embeddings=32,
            tie_word_embeddings=True,
            rope_parameters=longrope(head // 4) | {"partial_rotary_factor": 0.5},
        ),
        "olmo2": hf.Olmo2Config(**sizes, tie_word_embeddings=True),
        "olmo2-odd": hf.Olmo2Config(**sizes, attention_bias=True, head_dim=20),
        "olmo3": hf.Olmo3Config(
            **long,
            sliding_window=7,
            rope_parameters={"full_attention": yarn(rope_theta=200.0), "sliding_attention": dict(plain)},
        ),
        "ministral3": hf.Ministral3Config(
            **long,
            head_dim=32,
            rope_parameters=yarn(
                beta_fast=8.0,
                mscale=1.0,
                mscale_all_dim=0.5,
                llama_4_scaling_beta=0.4,
                original_max_position_embeddings=16,
            ),
        ),
        "ministral3-odd": hf.Ministral3Config(
            **sizes,
            head_dim=20,
            sliding_window=7,
            hidden_act="gelu_pytorch_tanh",
            rope_parameters=plain | {"llama_4_scaling_beta": 0.4, "original_max_position_embeddings": 9},
        ),
        "arcee": hf.ArceeConfig(**long, head_dim=32, rope_parameters=yarn()),
        "arcee-odd": hf.ArceeConfig(**sizes, attention_bias=True, mlp_bias=True, hidden_act="silu"),
        "nanochat-odd": hf.NanoChatConfig(
            **long, final_logit_softcapping=3.0, attention_bias=True, rope_parameters=yarn()
        ),
    }
