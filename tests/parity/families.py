"""Small models of the newer families and kinds of RoPE, with unusual settings, for transformers to make."""

import transformers as hf

# transformers keeps the padding token's row from its gradient.
NO_IDS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
# Its grouped product of experts has no float64, and no odd sizes.
EAGER = {"experts_implementation": "eager"}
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


def hybrid_families(sizes):
    head = sizes["hidden_size"] // sizes["num_attention_heads"]
    linear, full, sliding = "linear_attention", "full_attention", "sliding_attention"
    experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    gemma = {"sliding_window": 7, "head_dim": 32, "vocab_size_per_layer_input": sizes["vocab_size"]}
    return {
        "lfm2": hf.Lfm2Config(**sizes, full_attn_idxs=[2], block_multiple_of=64, block_ffn_dim_multiplier=1.3),
        "lfm2-odd": hf.Lfm2Config(
            **sizes,
            layer_types=[full, "conv", full, "conv"],
            conv_L_cache=5,
            conv_bias=True,
            block_auto_adjust_ff_dim=False,
            head_dim=head + 2,
            norm_eps=1e-3,
            tie_word_embeddings=False,
        ),
        "qwen3_5": hf.Qwen3_5TextConfig(
            **sizes,
            head_dim=32,
            linear_key_head_dim=32,
            linear_value_head_dim=32,
            linear_num_key_heads=2,
            linear_num_value_heads=8,
            tie_word_embeddings=True,
        ),
        "qwen3_5-odd": hf.Qwen3_5TextConfig(
            **sizes,
            layer_types=[linear, full, linear, linear],
            head_dim=20,
            attention_bias=True,
            hidden_act="gelu_pytorch_tanh",
            linear_conv_kernel_dim=2,
            linear_key_head_dim=10,
            linear_value_head_dim=19,
            linear_num_key_heads=3,
            linear_num_value_heads=3,
            rope_parameters=yarn(partial_rotary_factor=0.6, mrope_section=[2, 2, 2], mrope_interleaved=True),
        ),
        "qwen3_moe": hf.Qwen3MoeConfig(**sizes, **experts, head_dim=32, norm_topk_prob=True, router_aux_loss_coef=0.0),
        "qwen3_moe-odd": hf.Qwen3MoeConfig(
            **sizes | {"num_experts": 40, "num_experts_per_tok": 3, "moe_intermediate_size": 9},
            decoder_sparse_step=2,
            mlp_only_layers=[1],
            use_sliding_window=True,
            sliding_window=7,
            attention_bias=True,
            hidden_act="gelu_pytorch_tanh",
            router_aux_loss_coef=0.0,
        ),
        "gemma4": hf.Gemma4TextConfig(
            **sizes | {"num_hidden_layers": 5},
            **gemma,
            layer_types=[sliding, sliding, full, sliding, full],
            global_head_dim=64,
            hidden_size_per_layer_input=64,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            final_logit_softcapping=3.0,
        ),
        "gemma4-experts": hf.Gemma4TextConfig(
            **sizes | {"num_hidden_layers": 2},
            **gemma,
            global_head_dim=64,
            hidden_size_per_layer_input=0,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            enable_moe_block=True,
            num_experts=5,
            top_k_experts=2,
            moe_intermediate_size=64,
        ),
        "gemma4-odd": hf.Gemma4TextConfig(
            **sizes,
            **gemma | {"head_dim": 10},
            layer_types=[full, sliding, full, full],
            per_layer_config={layer: {"head_dim": 14, "num_key_value_heads": 4} for layer in [0, 2, 3]},
            hidden_size_per_layer_input=5,
            num_kv_shared_layers=2,
            attention_bias=True,
            tie_word_embeddings=False,
            hidden_activation="silu",
            rope_parameters={
                full: {"rope_type": "proportional", "rope_theta": 90.0, "partial_rotary_factor": 0.6, "factor": 2.0},
                sliding: {"rope_type": "linear", "rope_theta": 50.0, "factor": 3.0},
            },
        ),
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
        **hybrid_families(sizes),
        "nanochat-odd": hf.NanoChatConfig(
            **long, final_logit_softcapping=3.0, attention_bias=True, rope_parameters=yarn()
        ),
    }
