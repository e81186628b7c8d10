/* The lists are those of transformers 5.27. */
#include "engine/formats/architectures.h"

#include <string.h>

/* Both are words with spaces between them. */
struct architecture {
    const char *model_types, *parts;
};

/* Their _keep_in_fp32_modules. */
static const struct architecture unfit_for_f16[] = {
    {"afmoe gpt_oss", "norm"},
    {"axk2 deepseek_v32 glm_moe_dsa mistral_large4 mistral_large4_text", "indexer.weights_proj"},
    {"blip-2", "qformer query_tokens"},
    {"deepseek_v4",
     "self_attn.compressor.gate_proj self_attn.compressor.indexer.gate_proj "
     "self_attn.compressor.indexer.kv_proj self_attn.compressor.indexer.scorer.weights_proj "
     "self_attn.compressor.kv_proj"},
    {"inkling2_loop inkling2_loop_text",
     "k_message_gate.down_proj mlp_message_gate.down_proj q_message_gate.down_proj "
     "v_message_gate.down_proj"},
    {"instructblip instructblipvideo", "query_tokens"},
    {"longcat_flash", "classifier.weight"},
    {"mt5 pop2piano t5 udop umt5", "wo"},
    {"rwkv", "time_decay time_first"},
};

/* Their _keep_in_fp32_modules_strict, and what their constructors make as float32. */
static const struct architecture unfit_for_halves[] = {
    {"afmoe", "expert_bias"},
    {"apertus1p5", "audio_tokenizer vision_tokenizer"},
    {"axk1 axk2 deepseek_v3 deepseek_v32 dots1 dots3_note dots3_note_text "
     "dots3_note_vision_encoder ernie4_5_moe ernie4_5_vl_moe ernie4_5_vl_moe_text "
     "ernie4_5_vl_moe_vision exaone_moe glm4_moe glm4_moe_lite glm4v_moe glm4v_moe_text "
     "glm4v_moe_vision glm_moe_dsa hy_v3 minicpm5_moe nemotron_h solar_open",
     "e_score_correction_bias gate.weight"},
    {"bailing_hybrid", "A_log conv1d dt_bias e_score_correction_bias gate.weight"},
    {"beam mimo_v2_flash", "e_score_correction_bias mlp.gate.weight"},
    {"clvp clvp_decoder clvp_encoder evolla", "inv_freq"},
    {"cohere_asr_v2", "alignment_head"},
    {"d_fine deimv2 rt_detr_v2", "_points_scale"},
    {"deepseek_ocr2_text deepseek_v2 unlimited_ocr_text", "gate.weight"},
    {"deepseek_v4", "attn_hc e_score_correction_bias ffn_hc hc_head norm position_bias sinks"},
    {"ergo",
     "attention_residual_gate e_score_correction_bias embed_tokens feedforward_residual_gate "
     "mlp.gate.linear.weight norm"},
    {"esmfold2",
     "boundaries distogram_head fourier norm.bias norm.weight norm_mix norm_single norm_start"},
    {"flint", "gate.weight sinks"},
    {"glm5_next glm5_next_text glm5_next_vision",
     "A_log attn_hc.base attn_hc.scale conv1d dt_bias e_score_correction_bias ffn_hc.base "
     "ffn_hc.scale gate.weight"},
    {"gradium_phonon_tts pocket_tts", "freqs latent_mean latent_std"},
    {"granite_speech5_ctc granite_speech5_encoder", "conv.norm"},
    {"hy_v4 hy_v4_vl",
     "base e_score_correction_bias fn gate.weight k_norm lm_head scale sinks weights_proj"},
    {"hy_v4_vl_text hy_v4_vl_vision",
     "base e_score_correction_bias fn gate.weight k_norm scale sinks weights_proj"},
    {"inkling2 inkling2_text inkling2_vision",
     "attention_input e_score_correction_bias final_input mlp.gate.weight mlp_input "
     "post_attention_convolution post_mlp_convolution sconv.conv1d"},
    {"inkling2_loop inkling2_loop_text",
     "attention_input e_score_correction_bias final_input forget_gate_proj message_gate_proj "
     "message_input mlp.gate.weight mlp_input post_attention_convolution post_mlp_convolution "
     "sconv.conv1d"},
    {"inkling_audio inkling_mm_model inkling_text inkling_vision",
     "attn_sconv e_score_correction_bias gate.global_scale k_sconv mlp_sconv v_sconv"},
    {"kimi_linear", "dt_bias e_score_correction_bias gate.weight"},
    {"kolibri1 kolibri1_1", "e_score_correction_bias"},
    {"kyutai_speech_to_text", "codec_model"},
    {"mimi", "codebook.initialized"},
    {"mistral_large4 mistral_large4_text", "mlp.gate.weight rotary_emb"},
    {"muse_spark muse_spark_audio muse_spark_text muse_spark_vision",
     "e_score_correction_bias mlp.gate.weight post_attention_residual_gate "
     "post_feedforward_residual_gate"},
    {"nemo_speechlm", "audio_tower multi_modal_projector"},
    {"olmo_hybrid zamba", "A_log"},
    {"openai_privacy_filter", "sinks"},
    {"slanext slanext_vision", "structure_attention_cell structure_generator"},
    {"videoprism videoprism_text_model", "text_model.embeddings.position_embedding"},
    {"voxtral voxtral_encoder", "embed_positions"},
    {"weathernext2", "geometry."},
    {"xlnet", "mask_emb rel_attn.k rel_attn.o rel_attn.q rel_attn.r rel_attn.seg_embed rel_attn.v"},
    {"zaya", "balancing_biases"},
};

/* What save_pretrained calls some of those. */
static const struct architecture renamed_on_disk[] = {
    {"bailing_hybrid hy_v3 kolibri1 kolibri1_1", "expert_bias"},
    {"deepseek_v4", ".ape attn_sink gate.bias hc_attn_ hc_ffn_"},
    {"ergo", "_residual.scale gate_kernel router_bias tok_embeddings"},
    {"flint", "softmax_offset"},
    {"glm5_next glm5_next_text", "hc_attn_base hc_attn_scale hc_ffn_base hc_ffn_scale"},
    {"hy_v4 hy_v4_vl hy_v4_vl_text", "learnable_sink_param"},
    {"inkling2 inkling2_loop inkling2_loop_text inkling2_text",
     "_queries _sconv. gate.bias output_query"},
    {"inkling_mm_model inkling_text", "gate.bias"},
    {"mistral_large4 mistral_large4_text", ".gate.weight"},
};

/* Whether one of the words is all of `text`, or else anywhere in it. */
static bool has_word(const char *words, const char *text, bool whole)
{
    size_t text_size = strlen(text);
    while (*words) {
        size_t size = strcspn(words, " ");
        if ((!whole || size == text_size) && memmem(text, text_size, words, size))
            return true;
        words += size + (words[size] == ' ');
    }
    return false;
}

static int add_from(struct float32_parts *parts, const struct architecture *list, size_t count,
                    const char *type)
{
    for (size_t i = 0; i < count; i++)
        if (has_word(list[i].model_types, type, true))
            TRY(VEC_PUSH(parts, list[i].parts));
    return CKPT_OK;
}

int architecture_add_parts(struct float32_parts *parts, const char *model_type, ckpt_dtype dtype)
{
    if (dtype == CKPT_F16)
        TRY(add_from(parts, unfit_for_f16, COUNT_OF(unfit_for_f16), model_type));
    if (dtype != CKPT_F16 && dtype != CKPT_BF16)
        return CKPT_OK;
    TRY(add_from(parts, unfit_for_halves, COUNT_OF(unfit_for_halves), model_type));
    return add_from(parts, renamed_on_disk, COUNT_OF(renamed_on_disk), model_type);
}

bool architecture_has_part(const struct float32_parts *parts, const char *name)
{
    VEC_EACH (each, parts)
        if (has_word(*each, name, false))
            return true;
    return false;
}

bool architecture_has_conv1d(const char *model_type)
{
    return has_word("clvp_decoder decision_transformer gpt2 imagegpt openai-gpt", model_type, true);
}

bool architecture_is_conv1d(const char *name)
{
    return has_word("c_attn c_fc c_proj q_attn", name, false);
}
