/* The settings are those of PEFT 0.22. One that is not listed here is refused if it is in use. */
#include "engine/formats/lora_config.h"

#include "engine/formats/json.h"

#include <math.h>
#include <regex.h>
#include <string.h>

enum {
    PATTERN_MAX_BYTES = 1000
};

/* Those that are read here, that only training reads, or whose effect shows in the tensors. */
static const char *const understood[] = {"alpha_pattern",
                                         "astra_config",
                                         "auto_mapping",
                                         "base_model_name_or_path",
                                         "bias",
                                         "corda_config",
                                         "ensure_weight_tying",
                                         "eva_config",
                                         "exclude_modules",
                                         "fan_in_fan_out",
                                         "inference_mode",
                                         "init_lora_weights",
                                         "layers_pattern",
                                         "layers_to_transform",
                                         "loftq_config",
                                         "lora_alpha",
                                         "lora_bias",
                                         "lora_dropout",
                                         "lora_ga_config",
                                         "megatron_core",
                                         "modules_to_save",
                                         "modules_to_tie",
                                         "peft_type",
                                         "peft_version",
                                         "qalora_group_size",
                                         "r",
                                         "rank_pattern",
                                         "revision",
                                         "runtime_config",
                                         "target_modules",
                                         "target_modules_to_tie",
                                         "task_type",
                                         "use_rslora"};

static bool is_among(const char *word, const char *const *words, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(word, words[i]) == 0)
            return true;
    return false;
}

static bool is_in_use(const json_t *value)
{
    return json_is_true(value) || json_number_value(value) != 0 || json_string_length(value) > 0 ||
           json_array_size(value) > 0 || json_object_size(value) > 0;
}

int lora_config_parse(json_t **config, const char *text)
{
    json_error_t error = {0};
    *config = json_loads(text + json_mark_size(text, strlen(text)), 0, &error);
    if (json_is_object(*config))
        return CKPT_OK;
    json_decref(*config);
    *config = NULL;
    return fail(CKPT_EINVAL, ADAPTER_CONFIG_NAME " is no JSON object: %s", error.text);
}

int lora_config_check(json_t *config)
{
    const char *type = json_string_value(json_object_get(config, "peft_type")), *key;
    if (!type || strcmp(type, "LORA") != 0)
        return fail(CKPT_EUNSUPPORTED, "its peft_type is %.50s, and only LORA can be merged",
                    type ? type : "missing");
    json_t *value;
    json_object_foreach (config, key, value)
        if (is_in_use(value) && !is_among(key, understood, COUNT_OF(understood)))
            return fail(CKPT_EUNSUPPORTED, "it has %.100s%s, and only plain LoRA can be merged",
                        key, strcmp(key, "use_dora") == 0 ? " (DoRA)" : "");
    return CKPT_OK;
}

const char *lora_config_find_base_change(const json_t *config)
{
    static const char *const harmless[] = {"gaussian", "eva", "orthogonal", "nora"};
    const char *init = json_string_value(json_object_get(config, "init_lora_weights"));
    return init && !is_among(init, harmless, COUNT_OF(harmless)) ? init : NULL;
}

/* Rewrites one of Python's regular expressions for POSIX. False if it has more than both share. */
static bool translate(struct buffer *out, const char *pattern)
{
    bool in_set = false;
    for (const char *at = pattern; *at; at++) {
        if (*at == '\\' && (in_set || !at[1] || !strchr("dw.", at[1])))
            return false;
        if (*at == '{' || (!in_set && strchr("*+?", *at) && at[1] && strchr("*+?", at[1])))
            return false;
        if (*at == '\\') {
            at++;
            buffer_printf(out, "%s", *at == 'd' ? "[0-9]" : *at == 'w' ? "[[:alnum:]_]" : "\\.");
            continue;
        }
        in_set = *at == '[' || (in_set && *at != ']');
        buffer_put(out, at, 1);
        at += !in_set && strncmp(at, "(?:", 3) == 0 ? 2 : 0;
    }
    return true;
}

static int match_layer(bool *matches, const char *pattern, const char *layer)
{
    struct buffer text = {0};
    regex_t compiled;
    buffer_printf(&text, "^(.*\\.)?(");
    bool is_read = strlen(pattern) <= PATTERN_MAX_BYTES && translate(&text, pattern);
    buffer_printf(&text, ")$");
    int rc = buffer_status(&text);
    if (rc == CKPT_OK &&
        (!is_read || regcomp(&compiled, buffer_text(&text), REG_EXTENDED | REG_NOSUB)))
        rc = fail(CKPT_EUNSUPPORTED, "its alpha_pattern '%.200s' is too intricate", pattern);
    if (rc == CKPT_OK) {
        *matches = regexec(&compiled, layer, 0, NULL, 0) == 0;
        regfree(&compiled);
    }
    buffer_free(&text);
    return rc;
}

int lora_config_scale(double *scale, const json_t *config, const char *layer, int64_t rank)
{
    const json_t *alpha = json_object_get(config, "lora_alpha");
    const char *pattern;
    json_t *own;
    json_object_foreach (json_object_get(config, "alpha_pattern"), pattern, own) {
        bool matches = false;
        TRY(match_layer(&matches, pattern, layer));
        if (matches) {
            alpha = own;
            break;
        }
    }
    if (!json_is_number(alpha))
        return fail(CKPT_EINVAL, "its config has no lora_alpha for '%.200s'", layer);
    bool is_stabilized = is_in_use(json_object_get(config, "use_rslora"));
    *scale = json_number_value(alpha) / (is_stabilized ? sqrt((double)rank) : (double)rank);
    return CKPT_OK;
}

const char *lora_config_find_difference(const json_t *a, const json_t *b)
{
    static const char *const keys[] = {"peft_type", "lora_alpha", "alpha_pattern", "use_rslora"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *x = json_object_get(a, keys[i]), *y = json_object_get(b, keys[i]);
        bool is_same = json_is_number(x) && json_is_number(y)
                           ? json_number_value(x) == json_number_value(y)
                           : json_equal(x, y) || (!is_in_use(x) && !is_in_use(y));
        if (!is_same)
            return keys[i];
    }
    return NULL;
}
