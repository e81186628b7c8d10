/* Deciding which tensors an export may cast. A save's notes say exactly what the model's library
 * would leave uncast. Weights without them are classified by their config and by the dtypes that
 * they have, and in doubt are not rounded: a library casts what it needs to as it loads, but cannot
 * bring lost bits back. */
#include "engine/export/casts.h"

#include "base/text.h"
#include "engine/formats/architectures.h"
#include "engine/formats/cast.h"
#include "engine/formats/model_config.h"
#include "engine/load/checkpoint.h"
#include "engine/store/op.h"
#include "engine/store/store.h"
#include "engine/weights/blend.h"
#include "engine/weights/tensor_source.h"

#include <chunkpoint/bindings.h>
#include <string.h>

struct entry_list {
    VEC_MEMBERS(const ckpt_entry *);
};

/* The tensors of one model. */
struct weight_group {
    struct entry_list tensors;
    size_t prefix_size;
    const char *config;  /* its text, or NULL */
    bool is_adapter;     /* PEFT holds those in F32, whatever their base is */
    bool has_own_dtypes; /* from the notes */
};

static bool is_half(ckpt_dtype dtype)
{
    return dtype == CKPT_F16 || dtype == CKPT_BF16;
}

static int keep(struct cast_rules *rules, const char *name, ckpt_dtype dtype)
{
    const ckpt_dtype *kept = arena_copy(&rules->arena, &dtype, sizeof dtype);
    return kept ? map_put(&rules->kept, name, strlen(name), kept) : CKPT_ENOMEM;
}

static int mark_quantized(struct cast_rules *rules, const ckpt_entry *tensor, const char *why)
{
    return why ? map_put(&rules->quantized, tensor->name, strlen(tensor->name), why) : CKPT_ENOMEM;
}

/* ---- One model ---- */

/* Whether the weights have been cast already, so that those still in F32 were left on purpose. */
static bool is_mixed(const struct weight_group *group, const struct model_config *config)
{
    uint64_t halves = 0, wider = 0;
    VEC_EACH (entry, &group->tensors) {
        if (cast_supports((*entry)->dtype))
            *(is_half((*entry)->dtype) ? &halves : &wider) +=
                (*entry)->size / (ckpt_dtype_bits((*entry)->dtype) / 8);
    }
    return halves > 0 && (halves >= wider || is_half(config->dtype));
}

static int classify_tensors(struct cast_rules *rules, const struct weight_group *group,
                            const struct model_config *config)
{
    bool keeps_f32 = is_half(rules->dtype) && (group->is_adapter || is_mixed(group, config));
    struct float32_parts parts = {0};
    int rc = CKPT_OK;
    for (size_t i = 0; i < config->model_types.count && rc == CKPT_OK; i++)
        rc = architecture_add_parts(&parts, config->model_types.items[i], rules->dtype);
    for (size_t i = 0; i < group->tensors.count && rc == CKPT_OK; i++) {
        const ckpt_entry *tensor = group->tensors.items[i];
        if (config->is_quantized)
            rc = mark_quantized(rules, tensor, "its config has a quantization_config");
        else if (!group->has_own_dtypes &&
                 ((keeps_f32 && tensor->dtype == CKPT_F32) ||
                  architecture_has_part(&parts, tensor->name + group->prefix_size)))
            rc = keep(rules, tensor->name, CKPT_F32);
    }
    VEC_FREE(&parts);
    return rc;
}

static int classify_group(struct cast_rules *rules, const struct weight_group *group)
{
    struct model_config config = {0};
    int rc = group->config ? model_config_read(&config, &rules->arena, group->config) : CKPT_OK;
    if (rc == CKPT_OK)
        rc = classify_tensors(rules, group, &config);
    VEC_FREE(&config.model_types);
    return rc;
}

/* ---- Models that a save has described ---- */

static int keep_as_noted(struct cast_rules *rules, const char *prefix, json_t *dtypes)
{
    const char *member;
    json_t *value;
    if (!rules->dtype)
        return CKPT_OK;
    json_object_foreach (json_object_get(dtypes, ckpt_dtype_name(rules->dtype)), member, value) {
        ckpt_dtype dtype = ckpt_dtype_parse(json_string_value(value));
        if (!cast_supports(dtype))
            return fail_notes("dtype");
        const char *name = arena_format(&rules->arena, "%s%s", prefix, member);
        TRY(name ? keep(rules, name, dtype) : CKPT_ENOMEM);
    }
    return CKPT_OK;
}

static int classify_model(struct cast_rules *rules, const struct entry_list *all,
                          const char *prefix, json_t *node)
{
    json_t *dtypes = json_object_get(node, "dtypes");
    const char *format = json_string_value(json_object_get(node, "format"));
    const json_t *config = json_object_get(json_object_get(node, "files"), MODEL_CONFIG_NAME);
    struct weight_group group = {.prefix_size = strlen(prefix),
                                 .config = json_string_value(config),
                                 .is_adapter = format && strcmp(format, "peft") == 0,
                                 .has_own_dtypes = dtypes != NULL};
    int rc = keep_as_noted(rules, prefix, dtypes);
    VEC_EACH (entry, all)
        if (rc == CKPT_OK && text_starts_with((*entry)->name, prefix))
            rc = VEC_PUSH(&group.tensors, *entry);
    if (rc == CKPT_OK)
        rc = classify_group(rules, &group);
    VEC_FREE(&group.tensors);
    return rc;
}

/* A part that is exported by itself is loaded without the model around it. */
static int classify_models(struct cast_rules *rules, const struct cast_inputs *inputs,
                           const struct entry_list *all)
{
    const char *prefix;
    json_t *node;
    json_object_foreach (json_object_get(inputs->notes->root, "models"), prefix, node)
        if (!inputs->model || text_starts_with(prefix, inputs->model))
            TRY(classify_model(rules, all, prefix, node));
    return CKPT_OK;
}

/* ---- Weights that were imported ---- */

static int read_config(const char **text, struct arena *arena, const struct cast_inputs *inputs,
                       const char *beside)
{
    const char *path =
        arena_format(arena, "%.*s" MODEL_CONFIG_NAME, path_folder_size(beside), beside);
    if (!path)
        return CKPT_ENOMEM;
    const ckpt_entry *entry =
        ckpt_checkpoint_find(inputs->checkpoint, CKPT_FILE, path, CKPT_SHARED);
    char *read = NULL;
    if (entry)
        TRY(tensor_source_read(&read, arena, inputs->checkpoint, entry, MODEL_CONFIG_MAX_BYTES,
                               inputs->op));
    *text = read;
    return CKPT_OK;
}

static int list_set(struct entry_list *tensors, struct arena *arena, ckpt_checkpoint *checkpoint,
                    const struct weight_set *set)
{
    for (size_t i = 0; i < set->shard_count; i++) {
        VEC_EACH (tensor, &set->shards[i].header.tensors) {
            const char *name = arena_format(arena, "%s%s", set->prefix, tensor->name);
            if (!name)
                return CKPT_ENOMEM;
            const ckpt_entry *entry =
                ckpt_checkpoint_find(checkpoint, CKPT_TENSOR, name, CKPT_SHARED);
            if (entry)
                TRY(VEC_PUSH(tensors, entry));
        }
    }
    return CKPT_OK;
}

static int classify_set(struct cast_rules *rules, const struct cast_inputs *inputs,
                        const struct weight_set *set)
{
    const char *path = weight_set_path(set);
    struct weight_group group = {.prefix_size = strlen(set->prefix),
                                 .is_adapter = path_is_adapter(path)};
    struct arena scratch = {0};
    int rc = list_set(&group.tensors, &scratch, inputs->checkpoint, set);
    if (rc == CKPT_OK && !group.is_adapter) /* a config beside an adapter is its base's */
        rc = read_config(&group.config, &scratch, inputs, path);
    if (rc == CKPT_OK)
        rc = classify_group(rules, &group);
    VEC_FREE(&group.tensors);
    arena_free(&scratch);
    return rc;
}

static int classify_imports(struct cast_rules *rules, const struct cast_inputs *inputs,
                            const struct entry_list *all)
{
    VEC_EACH (set, &inputs->imported->sets)
        TRY(classify_set(rules, inputs, set));
    if (inputs->imported->sets.count > 0 || inputs->notes->root)
        return CKPT_OK;
    /* Tensors from any other file are a model's if there is a config to say so. */
    struct weight_group group = {.tensors = *all};
    TRY(read_config(&group.config, &rules->arena, inputs, ""));
    return group.config ? classify_group(rules, &group) : CKPT_OK;
}

/* ---- Codes with their scales ---- */

static const char *last_part(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* Masks, counts and a generator's state are integers too, but neither matrices nor weights. */
static bool holds_codes(const ckpt_entry *tensor)
{
    ckpt_dtype dtype = tensor->dtype;
    if (tensor->ndim == 0)
        return false;
    if (dtype >= CKPT_F8_E4M3 || dtype == CKPT_I8 ||
        (dtype == CKPT_U8 && (tensor->ndim == 2 || tensor->ndim == 3)))
        return true;
    return dtype >= CKPT_U8 && dtype <= CKPT_I32 && strstr(last_part(tensor->name), "weight");
}

static bool holds_scales(const ckpt_entry *tensor)
{
    const char *last = last_part(tensor->name);
    return cast_supports(tensor->dtype) &&
           (strstr(last, "scale") || strstr(last, "absmax") || strcmp(last, "SCB") == 0);
}

/* Scales lie beside their codes, as "fc.weight_scale", or under them, as "fc.weight.absmax".
 * Codes of the second sort may be packed into any dtype. */
static int find_scaled_codes(struct cast_rules *rules, const struct entry_list *all,
                             struct map *codes)
{
    VEC_EACH (entry, all) {
        const char *name = (*entry)->name;
        const char *under = arena_format(&rules->arena, "%s.", name);
        TRY(under ? map_put(codes, under, strlen(under), *entry) : CKPT_ENOMEM);
        if (holds_codes(*entry))
            TRY(map_put(codes, name, (size_t)(last_part(name) - name), *entry));
    }
    VEC_EACH (entry, all) {
        const char *name = (*entry)->name;
        const ckpt_entry *code = map_get(codes, name, (size_t)(last_part(name) - name));
        if (!code || !holds_scales(*entry))
            continue;
        const char *why = arena_format(&rules->arena, "'%.200s' is %s, with the scales '%.200s'",
                                       code->name, ckpt_dtype_name(code->dtype), name);
        TRY(mark_quantized(rules, code, why));
        TRY(mark_quantized(rules, *entry, why));
    }
    return CKPT_OK;
}

/* ---- The rules ---- */

static int list_tensors(struct entry_list *all, const struct cast_inputs *inputs)
{
    for (size_t i = 0; i < ckpt_checkpoint_count(inputs->checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(inputs->checkpoint, i);
        if (entry->kind == CKPT_TENSOR)
            TRY(VEC_PUSH(all, entry));
    }
    VEC_EACH (tensor, &inputs->notes->frozen)
        TRY(VEC_PUSH(all, &tensor->entry));
    return CKPT_OK;
}

int cast_rules_make(struct cast_rules *rules, const struct cast_inputs *inputs, ckpt_dtype dtype)
{
    *rules = (struct cast_rules){.dtype = dtype};
    if (!dtype && !inputs->needs_roles)
        return CKPT_OK;
    const char *prefix;
    json_t *value;
    json_object_foreach (json_object_get(inputs->notes->root, "quantized"), prefix, value)
        if (json_is_true(value))
            TRY(map_mark(&rules->quantized_prefixes, prefix, strlen(prefix)));
    struct entry_list all = {0};
    struct map codes = {0};
    int rc = list_tensors(&all, inputs);
    if (rc == CKPT_OK)
        rc = find_scaled_codes(rules, &all, &codes);
    if (rc == CKPT_OK)
        rc = classify_models(rules, inputs, &all);
    if (rc == CKPT_OK)
        rc = classify_imports(rules, inputs, &all);
    map_free(&codes);
    VEC_FREE(&all);
    return rc;
}

static bool is_noted_as_quantized(const struct cast_rules *rules, const char *name)
{
    for (size_t size = 0; name[size]; size++)
        if ((size == 0 || name[size - 1] == '.') && map_get(&rules->quantized_prefixes, name, size))
            return true;
    return false;
}

/* An optimizer's `step` is a count that happens to be a float, and BF16 counts only to 256. */
static bool is_step(const ckpt_entry *tensor)
{
    const char *last = last_part(tensor->name);
    return tensor->ndim == 0 && last != tensor->name && strcmp(last, "step") == 0;
}

enum tensor_role cast_rules_role(const struct cast_rules *rules, const ckpt_entry *tensor)
{
    const char *name = tensor->name;
    if (is_step(tensor))
        return TENSOR_COUNTS;
    if (map_get(&rules->quantized, name, strlen(name)) || is_noted_as_quantized(rules, name) ||
        holds_codes(tensor))
        return TENSOR_QUANTIZED;
    if (blend_sum_bytes(tensor->dtype))
        return TENSOR_VALUES;
    /* A sparse tensor's values mean nothing at another's indices. */
    return strstr(last_part(name), "indices") ? TENSOR_QUANTIZED : TENSOR_COUNTS;
}

int cast_rules_choose(ckpt_dtype *written, const struct cast_rules *rules, const ckpt_entry *tensor)
{
    const char *name = tensor->name;
    *written = tensor->dtype;
    if (!rules->dtype)
        return CKPT_OK;
    const char *why = map_get(&rules->quantized, name, strlen(name));
    if (why || is_noted_as_quantized(rules, name))
        return fail(CKPT_EINVAL,
                    "cannot cast '%.200s', which belongs to a quantized model: %s. Leave out the "
                    "dtype, or dequantize the model first",
                    name, why ? why : "it was saved from quantized data");
    const ckpt_dtype *kept = map_get(&rules->kept, name, strlen(name));
    if (cast_supports(tensor->dtype) && !is_step(tensor))
        *written = kept ? *kept : rules->dtype;
    return CKPT_OK;
}

void cast_rules_free(struct cast_rules *rules)
{
    map_free(&rules->kept);
    map_free(&rules->quantized);
    map_free(&rules->quantized_prefixes);
    arena_free(&rules->arena);
}

/* ---- For a program that writes a format itself ---- */

struct ckpt_casts {
    ckpt_checkpoint *checkpoint;
    struct cast_rules rules;
};

static int inspect(ckpt_op *op, void *arg)
{
    ckpt_casts *casts = arg;
    struct layout imported = {0};
    struct model_notes notes = {0};
    struct arena arena = {0};
    struct cast_inputs inputs = {casts->checkpoint, &imported, &notes, NULL, op, false};
    int rc = tensor_source_read_layout(&imported, &arena, casts->checkpoint, op);
    if (rc == CKPT_OK)
        rc = notes_read(&notes, casts->checkpoint, op);
    if (rc == CKPT_OK)
        rc = cast_rules_make(&casts->rules, &inputs, casts->rules.dtype);
    notes_free(&notes);
    layout_free(&imported);
    arena_free(&arena);
    return rc;
}

static void release_nothing(void *arg)
{
    (void)arg;
}

static int inspect_and_wait(ckpt_casts *casts)
{
    ckpt_op *op;
    struct failure kept = {0};
    TRY(op_start(&op, inspect, release_nothing, casts));
    failure_keep(&kept, ckpt_op_wait(op, CKPT_FOREVER));
    ckpt_op_close(op);
    return failure_raise(&kept);
}

int ckpt_casts_open(ckpt_casts **casts, ckpt_checkpoint *checkpoint, ckpt_dtype dtype)
{
    REQUIRE(casts);
    *casts = NULL;
    REQUIRE(checkpoint);
    TRY(cast_check(dtype));
    TRY(store_check(checkpoint_store(checkpoint)));
    ckpt_casts *made = mem_alloc(1, sizeof *made);
    if (!made)
        return CKPT_ENOMEM;
    *made = (ckpt_casts){checkpoint, {.dtype = dtype}};
    int rc = inspect_and_wait(made);
    if (rc == CKPT_OK)
        *casts = made;
    else
        ckpt_casts_close(made);
    return rc;
}

int ckpt_casts_choose(ckpt_dtype *written, const ckpt_casts *casts, const char *name,
                      ckpt_dtype stored, uint32_t ndim)
{
    REQUIRE(written);
    REQUIRE(casts);
    REQUIRE(name);
    return cast_rules_choose(written, &casts->rules,
                             &(ckpt_entry){.name = name, .dtype = stored, .ndim = ndim});
}

void ckpt_casts_close(ckpt_casts *casts)
{
    if (casts)
        cast_rules_free(&casts->rules);
    mem_free(casts);
}
