"""How the zoo shrinks a transformers config: rules on attribute names, then exceptions."""

import copy

LAYERS, WIDTH, HEADS, HEAD, VOCABULARY = 4, 128, 4, 32, 320
FIRST_PLAIN_TOKEN = 8

_DEPTHS = """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks
    num_decoder_layers num_encoder_layers"""
# Every width is a multiple of 16, as FP8 matmuls need.
_NAMES_BY_LIMIT = {
    1: "n_group n_groups topk_group num_expert_group first_k_dense_replace num_dense_layers depth",
    2: """num_experts_per_tok num_experts_per_token moe_k moe_topk zero_expert_num o_groups
        num_codebooks heads_per_ngram linear_num_key_heads max_window_layers split_ngram_parts
        n_layers_per_attn_res_block""",
    HEADS: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads index_n_heads
        index_num_heads indexer_n_heads num_key_value_heads num_kv_heads num_query_groups
        num_experts num_local_experts n_routed_experts moe_num_experts""",
    16: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size
        mamba_dt_rank time_step_rank mamba_chunk_size chunk_size""",
    HEAD: """head_dim d_head d_kv dim_head kv_channels qk_head_dim v_head_dim swa_head_dim
        global_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim
        indexer_head_dim attention_head_size query_pre_attn_scalar hidden_size_per_layer_input
        adapter_rank laurel_rank hc_lowrank mamba_d_head mamba_head_dim""",
    64: """kv_lora_rank q_lora_rank o_lora_rank router_hidden_size moe_intermediate_size
        expert_ffn_hidden_size input_embedding_size pronunciation_embed_dim shape_embed_dim""",
    WIDTH: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim
        lru_width attention_hidden_size input_size out_hidden_size output_embedding_size
        hidden_size_global backbone_hidden_size ple_embed_dim projector_input_dim
        projector_output_dim vision_output_dim prompt_mid_dim adapter_in_dim adapter_out_dim
        adapter_input_size downsample_hidden_size""",
    256: """d_ff dff d_inner dim_ff ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        feed_forward_size mlp_dim intermediate_size_mlp ngram_vocab_size_base""",
    VOCABULARY: "vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    512: "max_position_embeddings n_positions n_ctx max_seq_len",
}
_LIMITS = {name: limit for limit, names in _NAMES_BY_LIMIT.items() for name in names.split()}
_LIMITS |= dict.fromkeys(_DEPTHS.split(), LAYERS)

# Where one of these is None by default, the model cannot be built or lacks its experts.
_IF_NONE = {"head_dim": HEAD, "num_key_value_heads": HEADS, "num_experts_per_tok": 2}
_IF_NONE |= {"n_routed_experts": 4, "n_shared_experts": 1}

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32}
_ZAMBA = {
    "layers_block_type": ["linear_attention", "hybrid"] * 2,
    "attention_hidden_size": 2 * WIDTH,
    "attention_head_dim": 2 * HEAD,
}
_SOME_DENSE = {"mlp_layer_types": ["dense", "sparse"] * 2}
_CONV = {"layer_types": ["conv", "full_attention"] * 2}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
_EXPERTS |= {"moe_intermediate_size": 64}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_ASSISTANT |= {"enable_moe_block": False, "num_kv_shared_layers": LAYERS}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": HEAD}
_INDEXER |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
_EXCEPTIONS = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_size": [3, 4]},
    "cohere2_moe": _SOME_DENSE,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_v2": {"first_k_dense_replace": 1},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
    },
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_recurrent_layers": 2}
    | {"n_output_layers": 1}
    | _WINDOWS,
    "dots1": {"first_k_dense_replace": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 256},
    "gemma3n_text": _WINDOWS | {"num_kv_shared_layers": 1},
    "gemma3n_vision": {"architecture": "test_resnet"},
    "gemma4_assistant": {"text_config": _ASSISTANT},
    "gemma4_text": _EXPERTS,
    "gemma4_unified_assistant": {"text_config": {"num_kv_shared_layers": LAYERS}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoe_swa": {"shared_intermediate_size": 64},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "granitemoeshared": {"shared_intermediate_size": 64},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None, "L_cycles": 1},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "inkling_text": _SOME_DENSE,
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 2},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 2},
    "lfm2": _CONV | {"full_attn_idxs": [1, 3]},
    "lfm2_moe": _CONV,
    "llama4_text": {"moe_layers": [1, 3], "interleave_moe_layer_step": 2},
    "longcat_flash": {"num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mellum": _SOME_DENSE,
    "phi4_multimodal_audio": {"num_blocks": 1, "nemo_conv_channels": 32}
    | {"ext_pw_out_channel": WIDTH, "depthwise_separable_out_channel": WIDTH},
    "qwen3_moe": {"mlp_only_layers": [0]},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [32, 96], "hash_seed": 0},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA
    | {"hybrid_layer_ids": [1, 3], "mamba_headdim": 32, "use_shared_attention_adapter": True},
}


def tiny_config(model_type, overrides):
    import transformers

    config_class = transformers.CONFIG_MAPPING[model_type]
    start = {}
    if "musicgen" in model_type:  # Its causal model is its decoder alone.
        config_class = getattr(
            transformers, config_class.__name__.replace("Config", "DecoderConfig")
        )
    if model_type.endswith("_assistant"):  # Their default sub-config is missing or invalid.
        text = {"model_type": model_type.replace("assistant", "text"), "num_kv_shared_layers": 0}
        start["text_config"] = _ASSISTANT | text
    return _shrunk(config_class(**start), overrides)


def _shrunk(config, overrides):
    stock = config.to_dict()
    values = {name: _limited(name, value) for name, value in stock.items()}
    values |= _fewer_layers(stock)
    for name in ("num_key_value_heads", "swa_num_key_value_heads"):
        if stock.get(name):
            grouped = stock[name] < stock.get("num_attention_heads", 0)
            values[name] = min(stock[name], HEADS // 2 if grouped else HEADS)
    values |= {name: value for name, value in _IF_NONE.items() if stock.get(name, 0) is None}
    if stock.get("head_dim") and stock["head_dim"] == stock.get("qk_rope_head_dim"):
        values["head_dim"] = values["qk_rope_head_dim"]
    if "is_decoder" in stock:
        values["is_decoder"] = True
    values["tie_word_embeddings"] = False
    values |= copy.deepcopy(_EXCEPTIONS.get(config.model_type, {}))
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            own = _EXCEPTIONS.get(config.model_type, {}).get(name, {})
            values[name] = _shrunk(getattr(config, name), own | overrides.get(name, {}))
    values |= {name: value for name, value in overrides.items() if name not in config.sub_configs}
    if not values.pop("model_type"):
        # A bare group of settings, such as DBRX's, may refuse the names that every model has.
        values = {name: value for name, value in values.items() if value != stock.get(name)}
        values.pop("tie_word_embeddings", None)
    return type(config)(**values)


def _limited(name, value):
    if isinstance(value, list) and name.endswith(("token_id", "intermediate_size")):
        return [_limited(name, each) for each in value]
    if type(value) is not int:
        return value
    if name.endswith(("token_id", "token_index")):
        return value if value < FIRST_PLAIN_TOKEN else 256 + value % (VOCABULARY - 256)
    if name.endswith("vocab_size"):
        return VOCABULARY
    if name.endswith("intermediate_size"):
        return min(value, _LIMITS.get(name, 256))
    return min(value, _LIMITS.get(name, value))


def _fewer_layers(stock):
    """Cuts the lists that hold an entry for each layer, keeping a layer of every kind."""
    depth = next((stock[name] for name in _DEPTHS.split() if stock.get(name)), 0)
    lists = {
        name: _limited(name, value)
        for name, value in stock.items()
        if isinstance(value, list) and len(value) == depth > LAYERS
    }
    seen, firsts = set(), []
    for layer in range(depth):
        kinds = {
            (name, each[layer]) for name, each in lists.items() if isinstance(each[layer], str)
        }
        if kinds - seen:
            firsts.append(layer)
        seen |= kinds
    kept = sorted(list(dict.fromkeys([*firsts, *range(LAYERS)]))[:LAYERS])
    cut = {name: [each[layer] for layer in kept] for name, each in lists.items()}
    if per_layer := {int(key): own for key, own in (stock.get("per_layer_config") or {}).items()}:
        cut["per_layer_config"] = {
            place: {name: _limited(name, value) for name, value in per_layer[layer].items()}
            for place, layer in enumerate(kept)
            if layer in per_layer
        }
    return cut
