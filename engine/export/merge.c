/* Each tensor of an adapter is either a factor of an update to a tensor of the base, or takes the
 * place of one. The two are paired by their names without PEFT's wrappers. */
#include "engine/export/merge.h"

#include "base/text.h"
#include "engine/export/adapter.h"
#include "engine/export/base.h"
#include "engine/formats/architectures.h"
#include "engine/formats/cast.h"
#include "engine/formats/lora_config.h"
#include "engine/formats/model_config.h"
#include "engine/load/checkpoint.h"
#include "engine/tensor/entry.h"

#include <chunkpoint/bindings.h>
#include <string.h>

#define COPY_PART ".modules_to_save."

/* A tensor of the base. */
struct weight {
    const char *name; /* unwrapped */
    const ckpt_entry *entry;
    const struct frozen_tensor *frozen;
    bool is_written; /* as one that is tied to another is not */
    const ckpt_entry *replacement;
    struct lora_update *updates;
};

struct merge {
    struct export_request *request;
    json_t *base; /* its node, which is edited into the merged model's */
    struct model_config config;
    bool is_imported;
    VEC(struct weight *) weights;
    struct map by_name;
};

struct adapter {
    json_t *config;
    json_t *tensors;
    const json_t *layers; /* what its save noted of them, or NULL */
};

static char *unwrap(struct merge *merge, const char *name, size_t size, const char *ending)
{
    char *plain = arena_format(&merge->request->arena, "%.*s%s", (int)size, name, ending);
    char *copy = plain ? strstr(plain, COPY_PART) : NULL;
    const char *rest = copy ? strchr(copy + strlen(COPY_PART), '.') : NULL;
    if (rest)
        memmove(copy, rest, strlen(rest) + 1);
    ckpt_name_unwrap(plain);
    return plain;
}

static const char *member_of(const struct merge *merge, const ckpt_entry *entry)
{
    return entry->name + strlen(merge->request->view.prefix);
}

static const char *member_in(const json_t *from)
{
    return json_string_value(json_is_array(from) ? json_array_get(from, 0) : from);
}

static int find_member(const ckpt_entry **entry, struct merge *merge, const char *member)
{
    struct export_request *request = merge->request;
    if (!member)
        return fail_notes("tensor");
    const char *stored = arena_format(&request->arena, "%s%s", request->view.prefix, member);
    return stored ? notes_find_tensor(entry, &request->notes, request->checkpoint, stored)
                  : CKPT_ENOMEM;
}

/* ---- The base ---- */

static int add_weight(struct merge *merge, const ckpt_entry *entry, bool is_written)
{
    const char *member = member_of(merge, entry);
    struct weight added = {unwrap(merge, member, strlen(member), ""), entry,
                           notes_find_frozen(&merge->request->notes, entry->name),
                           .is_written = is_written};
    if (added.name && map_get(&merge->by_name, added.name, strlen(added.name)))
        return CKPT_OK;
    struct weight *weight = arena_copy(&merge->request->arena, &added, sizeof added);
    TRY(weight && added.name ? VEC_PUSH(&merge->weights, weight) : CKPT_ENOMEM);
    return map_put(&merge->by_name, added.name, strlen(added.name), weight);
}

static int add_if_tied(struct merge *merge, const ckpt_entry *entry)
{
    if (entry->kind != CKPT_TENSOR || entry->rank != CKPT_SHARED ||
        !text_starts_with(entry->name, merge->request->view.prefix))
        return CKPT_OK;
    const char *member = member_of(merge, entry);
    bool is_adapters = strstr(member, ".lora_") || strstr(member, COPY_PART) ||
                       strstr(member, ".trainable_tokens_");
    return is_adapters ? CKPT_OK : add_weight(merge, entry, false);
}

static json_t *written_weights(const struct merge *merge)
{
    return json_object_get(json_object_get(merge->base, "weights"), "model");
}

static int list_weights(struct merge *merge)
{
    struct export_request *request = merge->request;
    const json_t *files = json_object_get(merge->base, "files");
    const char *text = json_string_value(json_object_get(files, MODEL_CONFIG_NAME)), *written;
    TRY(text ? model_config_read(&merge->config, &request->arena, text) : CKPT_OK);
    if (merge->config.is_quantized)
        return fail(CKPT_EUNSUPPORTED, "its base is quantized: it has a quantization_config");
    json_t *from;
    json_object_foreach (written_weights(merge), written, from) {
        const ckpt_entry *entry;
        TRY(find_member(&entry, merge, member_in(from)));
        TRY(add_weight(merge, entry, true));
    }
    VEC_EACH (tensor, &request->notes.frozen)
        TRY(add_if_tied(merge, &tensor->entry));
    for (size_t i = 0; !merge->is_imported && i < ckpt_checkpoint_count(request->checkpoint); i++)
        TRY(add_if_tied(merge, ckpt_checkpoint_entry(request->checkpoint, i)));
    return CKPT_OK;
}

static int find_weight(struct weight **weight, const struct merge *merge, const char *name)
{
    if (!name)
        return CKPT_ENOMEM;
    *weight = map_get(&merge->by_name, name, strlen(name));
    return *weight ? CKPT_OK : fail(CKPT_EUNSUPPORTED, "its base has no tensor '%.200s'", name);
}

/* ---- One adapter ---- */

static int fail_misfit(const struct weight *weight, const ckpt_entry *tensor)
{
    return fail(CKPT_EUNSUPPORTED, "'%.200s', which is %s %s, does not fit the base's %s %s",
                tensor->name, ckpt_dtype_name(tensor->dtype),
                shape_label(tensor->ndim, tensor->shape).text,
                ckpt_dtype_name(weight->entry->dtype),
                shape_label(weight->entry->ndim, weight->entry->shape).text);
}

static int add_replacement(struct merge *merge, const char *name, const ckpt_entry *entry)
{
    struct weight *weight;
    TRY(find_weight(&weight, merge, unwrap(merge, name, strlen(name), "")));
    if (entry == weight->entry)
        return CKPT_OK;
    if (!entry_same_shape(entry, weight->entry->ndim, weight->entry->shape))
        return fail_misfit(weight, entry);
    if (weight->replacement && weight->replacement != entry)
        return fail(CKPT_EUNSUPPORTED, "it has two copies of '%.200s'", weight->name);
    weight->replacement = entry;
    return CKPT_OK;
}

/* A convolution's A has the kernel, and its B a kernel of size 1. */
static bool fits(const struct lora_update *update, const ckpt_entry *target, bool is_transposed)
{
    const ckpt_entry *a = update->a, *b = update->b;
    if (a->ndim < 2 || a->ndim != target->ndim || b->ndim != a->ndim || a->size == 0 ||
        a->shape[0] != b->shape[1] || (is_transposed && a->ndim > 2))
        return false;
    for (uint32_t i = 2; i < a->ndim; i++)
        if (a->shape[i] != target->shape[i] || b->shape[i] != 1)
            return false;
    return b->shape[0] == target->shape[is_transposed] &&
           a->shape[1] == target->shape[!is_transposed];
}

/* A config has only the fan_in_fan_out of the last layer that PEFT wrapped, so it is asked last. */
static bool is_conv1d(const struct merge *merge, const struct adapter *adapter,
                      const struct lora_update *update, const struct weight *weight)
{
    if (fits(update, weight->entry, true) != fits(update, weight->entry, false))
        return fits(update, weight->entry, true);
    VEC_EACH (type, &merge->config.model_types)
        if (architecture_has_conv1d(*type))
            return architecture_is_conv1d(weight->name);
    return json_is_true(json_object_get(adapter->config, "fan_in_fan_out"));
}

/* `name` has `part` in it, which is ".lora_A." or ".lora_embedding_A.". */
static int read_settings(struct lora_update *update, struct merge *merge,
                         const struct adapter *adapter, const struct weight *weight,
                         const char *name, const char *part)
{
    size_t size = (size_t)(strstr(name, part) - name);
    const char *key = arena_format(&merge->request->arena, "%.*s", (int)size, name);
    if (!key)
        return CKPT_ENOMEM;
    const json_t *noted = json_object_get(adapter->layers, key);
    update->is_transposed =
        strstr(part, "embedding") || (noted ? json_is_true(json_array_get(noted, 1))
                                            : is_conv1d(merge, adapter, update, weight));
    if (!cast_supports(weight->entry->dtype))
        return fail(CKPT_EUNSUPPORTED, "its base is quantized: '%.200s' is %s", weight->name,
                    ckpt_dtype_name(weight->entry->dtype));
    if (!fits(update, weight->entry, update->is_transposed) || !cast_supports(update->a->dtype) ||
        !cast_supports(update->b->dtype))
        return fail_misfit(weight, update->a);
    /* Such an initialization takes a part out of the base, which only a save can have seen. */
    const char *init = lora_config_find_base_change(adapter->config);
    if (init && weight->frozen && !weight->frozen->has_checksum)
        return fail(CKPT_EUNSUPPORTED, "its init_lora_weights, %.50s, changed the base's weights",
                    init);
    update->scale = json_number_value(json_array_get(noted, 0));
    const char *layer = unwrap(merge, name, size, "");
    if (!layer)
        return CKPT_ENOMEM;
    return noted ? CKPT_OK
                 : lora_config_scale(&update->scale, adapter->config, layer, update->a->shape[0]);
}

static int attach(struct merge *merge, struct weight *weight, struct lora_update update)
{
    if (update.scale == 0)
        return CKPT_OK;
    update.next = weight->updates;
    weight->updates = arena_copy(&merge->request->arena, &update, sizeof update);
    return weight->updates ? CKPT_OK : CKPT_ENOMEM;
}

/* Adds the update that has this A, and the bias of its B. `taken` counts their tensors. */
static int add_update(size_t *taken, struct merge *merge, const struct adapter *adapter,
                      const char *name, const ckpt_entry *a, const char *part)
{
    struct export_request *request = merge->request;
    size_t size = (size_t)(strstr(name, part) - name);
    struct lora_update update = {.source = request->own, .a = a};
    char *other = arena_format(&request->arena, "%s", a->name);
    char *letter = other ? strstr(other, part) : NULL;
    if (!letter)
        return other ? fail_notes("tensor") : CKPT_ENOMEM;
    letter[strlen(part) - strlen("A")] = 'B';
    if (!(update.b = tensor_source_find(request->own, other)) ||
        !tensor_source_find(request->own, a->name))
        return fail(CKPT_EUNSUPPORTED, "it lacks '%.200s'", other);
    struct weight *weight;
    TRY(find_weight(&weight, merge, unwrap(merge, name, size, ".weight")));
    TRY(read_settings(&update, merge, adapter, weight, name, part));
    TRY(attach(merge, weight, update));
    *taken += 2;

    if (!path_has_ending(other, ".weight"))
        return CKPT_OK;
    memcpy(other + strlen(other) - strlen("weight"), "bias", sizeof "bias");
    update.a = NULL;
    if (!(update.b = tensor_source_find(request->own, other)))
        return CKPT_OK;
    const char *bias = unwrap(merge, name, size, ".bias");
    if (bias && !map_get(&merge->by_name, bias, strlen(bias)))
        return fail(CKPT_EUNSUPPORTED,
                    "it has lora_bias, but its base has no '%.200s' to add that to", bias);
    TRY(find_weight(&weight, merge, bias));
    if (!entry_same_shape(update.b, weight->entry->ndim, weight->entry->shape) ||
        !cast_supports(update.b->dtype) || !cast_supports(weight->entry->dtype))
        return fail_misfit(weight, update.b);
    ++*taken;
    return attach(merge, weight, update);
}

static int add_adapter(struct merge *merge, const struct adapter *adapter)
{
    const char *written;
    json_t *from;
    size_t listed = 0, taken = 0;
    json_object_foreach (adapter->tensors, written, from) {
        const ckpt_entry *entry;
        TRY(find_member(&entry, merge, json_string_value(from)));
        const char *name = merge->is_imported ? written : member_of(merge, entry);
        const char *part = strstr(name, ".lora_A.") ? ".lora_A" : ".lora_embedding_A";
        bool is_b = strstr(name, ".lora_B.") || strstr(name, ".lora_embedding_B");
        listed += is_b || strstr(name, part);
        if (strstr(name, part))
            TRY(add_update(&taken, merge, adapter, name, entry, part));
        else if (!is_b)
            TRY(add_replacement(merge, name, entry));
    }
    return listed == taken ? CKPT_OK : fail(CKPT_EUNSUPPORTED, "its factors do not come in pairs");
}

/* ---- The merged model ---- */

static bool may_be_tied(const struct merge *merge, const struct weight *weight)
{
    VEC_EACH (other, &merge->weights)
        if (!(*other)->is_written &&
            entry_same_shape((*other)->entry, weight->entry->ndim, weight->entry->shape))
            return !weight->frozen || weight->frozen->tied;
    return false;
}

/* An adapter changes only the layer that it is on, and so not another that shares the weight. */
static int untie(struct merge *merge, const struct weight *changed)
{
    if (merge->config.is_encoder_decoder) /* some also scale their output if they are tied */
        return fail(CKPT_EUNSUPPORTED,
                    "it changes '%.200s', which is tied, and an encoder-decoder cannot be untied",
                    changed->name);
    VEC_EACH (each, &merge->weights) {
        json_t *member = (*each)->is_written ? NULL : json_string(member_of(merge, (*each)->entry));
        if (!(*each)->is_written &&
            json_object_set_new(written_weights(merge), (*each)->name, member))
            return fail(CKPT_ENOMEM, "out of memory");
    }
    json_t *text = json_object_get(json_object_get(merge->base, "files"), MODEL_CONFIG_NAME);
    if (!json_is_string(text))
        return CKPT_OK;
    struct buffer edited = {0};
    int rc = model_config_untie(&edited, json_string_value(text));
    if (rc == CKPT_OK && json_string_setn(text, buffer_text(&edited), edited.size) != 0)
        rc = fail(CKPT_ENOMEM, "out of memory");
    buffer_free(&edited);
    return rc;
}

static int describe_merged(struct merge *merge)
{
    struct export_request *request = merge->request;
    const struct weight *tied = NULL;
    VEC_EACH (each, &merge->weights) {
        const struct weight *weight = *each;
        const char *name = (weight->replacement ? weight->replacement : weight->entry)->name;
        if (weight->updates)
            TRY(map_put(&request->updates, name, strlen(name), weight->updates));
        if (!tied && (weight->updates || weight->replacement) && may_be_tied(merge, weight))
            tied = weight;
    }
    TRY(tied ? untie(merge, tied) : CKPT_OK);
    const char *written;
    json_t *from;
    json_object_foreach (written_weights(merge), written, from) {
        json_t *member = json_is_array(from) ? json_array_get(from, 0) : from;
        struct weight *weight;
        TRY(find_weight(&weight, merge,
                        unwrap(merge, member_in(from), strlen(member_in(from)), "")));
        if (weight->replacement && json_string_set(member, member_of(merge, weight->replacement)))
            return fail(CKPT_ENOMEM, "out of memory");
    }
    json_t *companions = json_object_get(request->view.node, "companions");
    if (companions && json_object_set(merge->base, "companions", companions) != 0)
        return fail(CKPT_ENOMEM, "out of memory");
    request->view = (struct model_view){request->view.prefix, merge->base, false, NULL};
    return CKPT_OK;
}

/* ---- Where the adapters are ---- */

static int merge_imported(struct merge *merge, struct adapter *adapter)
{
    struct export_request *request = merge->request;
    if (request->options->only_count > 0 || request->options->strip)
        return fail(CKPT_EINVAL, "an imported one is merged whole, without `only` or `strip`");
    TRY(adapter_read_top_config(&adapter->config, request));
    if (!adapter->config)
        return fail(CKPT_ENOTFOUND, "it has no " ADAPTER_CONFIG_NAME);
    TRY(lora_config_check(adapter->config));
    TRY(adapter_describe_imported(adapter->tensors, request, adapter->config));
    merge->base = request->view.node;
    TRY(list_weights(merge));
    return add_adapter(merge, adapter);
}

static int merge_stem(struct merge *merge, const char *stem, json_t *tensors, const json_t *layers)
{
    struct export_request *request = merge->request;
    const char *path =
        arena_format(&request->arena, "%.*s" ADAPTER_CONFIG_NAME, path_folder_size(stem), stem);
    if (!path)
        return CKPT_ENOMEM;
    const json_t *text = json_object_get(json_object_get(request->view.node, "files"), path);
    struct adapter adapter = {NULL, tensors, layers};
    int rc = json_is_string(text) ? lora_config_parse(&adapter.config, json_string_value(text))
                                  : fail_notes("file");
    if (rc == CKPT_OK)
        rc = lora_config_check(adapter.config);
    if (rc == CKPT_OK)
        rc = add_adapter(merge, &adapter);
    json_decref(adapter.config);
    return rc;
}

static int merge_saved(struct merge *merge)
{
    struct export_request *request = merge->request;
    if (!json_object_get(request->notes.root, "models"))
        return fail(CKPT_EINVAL, "the checkpoint was neither saved from a PEFT model nor imported "
                                 "from an adapter's folder");
    ckpt_export_options options = *request->options;
    options.format = CKPT_FORMAT_PEFT;
    options.flags |= CKPT_EXPORT_WITH_BASE;
    TRY(notes_choose(&request->view, &request->notes, checkpoint_store(request->checkpoint),
                     &options, true));
    merge->base = request->view.base;
    json_t *adapters = json_object_get(request->view.node, "weights"), *tensors;
    const json_t *active = json_object_get(request->view.node, "active");
    if (active ? json_object_size(active) == 0 : json_object_size(adapters) != 1)
        return fail(CKPT_EUNSUPPORTED, "the checkpoint does not name an adapter that was active");
    TRY(list_weights(merge));
    const char *stem;
    json_object_foreach (adapters, stem, tensors)
        if (!active || json_object_get(active, stem))
            TRY(merge_stem(merge, stem, tensors, json_object_get(active, stem)));
    return CKPT_OK;
}

int merge_adapters(struct export_request *request)
{
    struct merge merge = {.request = request, .is_imported = adapter_find_imported(request)};
    struct adapter imported = {.tensors = json_object()};
    int rc = imported.tensors ? CKPT_OK : fail(CKPT_ENOMEM, "out of memory");
    if (rc == CKPT_OK)
        rc = merge.is_imported ? merge_imported(&merge, &imported) : merge_saved(&merge);
    if (rc == CKPT_OK)
        rc = describe_merged(&merge);
    json_decref(imported.config);
    json_decref(imported.tensors);
    VEC_FREE(&merge.config.model_types);
    VEC_FREE(&merge.weights);
    map_free(&merge.by_name);
    return rc == CKPT_OK ? rc : fail_within(rc, "cannot merge the adapter");
}
