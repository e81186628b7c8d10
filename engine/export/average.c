/* Pairing the tensors of checkpoints by the names that they are exported under. */
#include "engine/export/average.h"

#include "engine/export/adapter.h"
#include "engine/export/base.h"
#include "engine/export/configs.h"
#include "engine/export/nans.h"
#include "engine/formats/lora_config.h"
#include "engine/load/checkpoint.h"
#include "engine/store/warnings.h"
#include "engine/tensor/entry.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum {
    COMPARED_ELEMENTS = 4 << 20 /* at a time */
};

/* One tensor of the export. */
struct member {
    struct export_tensor *tensor;
    struct blend blend;
    struct blend_term **end;
    size_t own_terms; /* the first ones, which come from the first checkpoint */
    size_t seen;      /* in so many of the others */
    bool has_nan;     /* in the first checkpoint */
};

struct average {
    const struct export_request *request;
    struct export_tensors *tensors;
    struct member *members;
    struct map by_key;
    json_t *adapter_config; /* the first checkpoint's, if an adapter is averaged unmerged */
    json_t *configs;        /* of the first checkpoint's models */
    json_t *differing;      /* its keys are the settings that the others do not share */
    struct arena *arena;
};

static struct message_text label_of(const ckpt_checkpoint *checkpoint)
{
    const ckpt_info *info = ckpt_checkpoint_info(checkpoint);
    struct message_text label;
    snprintf(label.text, sizeof label.text, "%s@%" PRId64, info->run, info->step);
    return label;
}

static ckpt_store *store_of(const struct average *average)
{
    return checkpoint_store(average->request->checkpoint);
}

/* ---- One checkpoint's share ---- */

struct addition {
    struct member *member;
    double weight;
    struct arena *arena;
};

static bool is_same_range(const struct stored_range *a, const struct stored_range *b)
{
    return a->entry == b->entry && a->first == b->first && a->count == b->count &&
           a->start == b->start && a->via == b->via && a->held == b->held;
}

/* What checkpoints have in common, as they do a base, is read once. */
static int add_term(void *arg, const struct stored_range *range)
{
    const struct addition *addition = arg;
    struct member *member = addition->member;
    struct blend_term *term = member->blend.terms;
    for (size_t i = 0; i < member->own_terms; i++, term = term->next) {
        if (is_same_range(&term->range, range)) {
            term->weight += addition->weight;
            return CKPT_OK;
        }
    }
    *member->end = term = arena_copy(
        addition->arena, &(struct blend_term){*range, addition->weight, NULL}, sizeof *term);
    if (!term)
        return CKPT_ENOMEM;
    member->end = &term->next;
    return CKPT_OK;
}

static int add_update(struct member *member, const struct export_tensor *tensor,
                      struct lora_update update, struct arena *arena)
{
    if (!update.a) {
        struct stored_range bias = {.source = update.source,
                                    .entry = update.b,
                                    .first = tensor->first,
                                    .count = export_tensor_count(tensor)};
        return add_term(&(struct addition){member, update.scale, arena}, &bias);
    }
    update.first = tensor->first;
    update.next = member->blend.updates;
    member->blend.updates = arena_copy(arena, &update, sizeof update);
    return member->blend.updates ? CKPT_OK : CKPT_ENOMEM;
}

static int add_share(struct member *member, const struct export_tensor *tensor,
                     const struct export_request *request, struct arena *arena)
{
    member->blend.divisor++;
    TRY(export_tensor_ranges(tensor, request->own, add_term, &(struct addition){member, 1, arena}));
    const char *name = tensor->entry->name;
    for (const struct lora_update *update = map_get(&request->updates, name, strlen(name)); update;
         update = update->next)
        TRY(add_update(member, tensor, *update, arena));
    return CKPT_OK;
}

/* ---- Pairing ---- */

static char *key_of(const struct export_tensor *tensor, const struct export_request *request,
                    struct arena *arena)
{
    const char *stem = request->is_one_file ? ""
                       : tensor->stem       ? tensor->stem
                                            : export_stem(request, tensor->set, arena);
    return stem ? arena_format(arena, "%" PRId32 " %zu %s%s", tensor->entry->rank, strlen(stem),
                               stem, tensor->written.name)
                : NULL;
}

/* Such as a rank's random state, which has no counterpart in a job of another size. */
static bool is_left_alone(const struct export_tensor *tensor)
{
    return tensor->role == TENSOR_COUNTS && tensor->entry->rank != CKPT_SHARED;
}

static int add_first(struct average *average, struct arena *scratch)
{
    for (size_t i = 0; i < average->tensors->count; i++) {
        struct member *member = &average->members[i];
        *member = (struct member){.tensor = &average->tensors->items[i]};
        member->end = &member->blend.terms;
        member->has_nan = export_tensor_has_nan(member->tensor, average->request);
        const char *key = key_of(member->tensor, average->request, scratch);
        TRY(key ? map_put(&average->by_key, key, strlen(key), member) : CKPT_ENOMEM);
        TRY(add_share(member, member->tensor, average->request, average->arena));
        for (const struct blend_term *term = member->blend.terms; term; term = term->next)
            member->own_terms++;
    }
    return CKPT_OK;
}

static int check_alike(const struct export_tensor *first, const struct export_tensor *other,
                       const char *first_label)
{
    const struct header_tensor *ours = &first->written, *theirs = &other->written;
    if (!entry_same_shape(&(ckpt_entry){.ndim = ours->ndim, .shape = ours->shape}, theirs->ndim,
                          theirs->shape))
        return fail(CKPT_EINVAL, "'%.200s' has the shape %s, but %s in %s", ours->name,
                    shape_label(theirs->ndim, theirs->shape).text,
                    shape_label(ours->ndim, ours->shape).text, first_label);
    if (first->entry->dtype != other->entry->dtype)
        return fail(CKPT_EINVAL, "'%.200s' is %s, but %s in %s", ours->name,
                    ckpt_dtype_name(other->entry->dtype), ckpt_dtype_name(first->entry->dtype),
                    first_label);
    return CKPT_OK;
}

/* NaN that every checkpoint has, as in a buffer that is not in use, spoils nothing. */
static int check_nan(const struct member *member, const struct export_tensor *other,
                     const struct export_request *request, const char *first_label)
{
    if (other->role != TENSOR_VALUES || export_tensor_has_nan(other, request) == member->has_nan)
        return CKPT_OK;
    return fail(CKPT_EINVAL, "'%.200s' holds NaN in %s, and so would the mean", other->written.name,
                member->has_nan ? first_label : label_of(request->checkpoint).text);
}

static int fail_unpaired(const struct average *average, const char *name, bool is_extra)
{
    const struct export_request *first = average->request;
    bool is_model = first->view.node ||
                    (first->layout.sets.count > 0 && json_object_size(average->configs) > 0);
    return fail(CKPT_EINVAL, "it %s '%.200s', which %s %s: %s", is_extra ? "has" : "lacks", name,
                label_of(first->checkpoint).text, is_extra ? "lacks" : "has",
                is_model ? "the models differ" : "choose tensors with `only`");
}

static int add_other(struct average *average, const struct export_tensors *tensors,
                     struct export_request *request, size_t number)
{
    struct message_text first = label_of(average->request->checkpoint);
    const char *extra = NULL;
    VEC_EACH (tensor, tensors) {
        const char *key = key_of(tensor, request, &request->arena);
        if (!key)
            return CKPT_ENOMEM;
        struct member *member = map_get(&average->by_key, key, strlen(key));
        if (is_left_alone(tensor))
            continue;
        if (!member) {
            extra = extra ? extra : tensor->written.name;
            continue;
        }
        TRY(check_alike(member->tensor, tensor, first.text));
        TRY(check_nan(member, tensor, request, first.text));
        TRY(add_share(member, tensor, request, average->arena));
        member->seen++;
        if (tensor->role == TENSOR_QUANTIZED)
            member->tensor->role = TENSOR_QUANTIZED;
    }
    for (size_t i = 0; i < average->tensors->count; i++) {
        const struct member *member = &average->members[i];
        if (member->seen != number && !is_left_alone(member->tensor))
            return fail_unpaired(average, member->tensor->written.name, false);
    }
    return extra ? fail_unpaired(average, extra, true) : CKPT_OK;
}

static int check_configs(const struct average *average, const struct export_tensors *tensors,
                         const struct export_request *request)
{
    json_t *configs;
    int rc = configs_read(&configs, tensors, request);
    if (rc == CKPT_OK)
        rc = configs_compare(average->differing, average->configs, configs,
                             label_of(average->request->checkpoint).text);
    json_decref(configs);
    return rc;
}

static void warn_of_settings(const struct average *average)
{
    struct buffer names = {0};
    const char *name;
    json_t *value;
    json_object_foreach (average->differing, name, value)
        buffer_printf(&names, "%s%s", names.size ? ", " : "", name);
    if (names.size > 0)
        store_warn(store_of(average),
                   "the mean goes by the config of %s, but the others differ in %s",
                   label_of(average->request->checkpoint).text, buffer_text(&names));
    buffer_free(&names);
}

/* The mean of adapters gets the first one's config, which must scale them all. */
static int check_adapter(const struct average *average, struct export_request *request)
{
    json_t *config;
    if (!average->adapter_config)
        return CKPT_OK;
    TRY(adapter_read_top_config(&config, request));
    const char *setting =
        config ? lora_config_find_difference(average->adapter_config, config) : NULL;
    json_decref(config);
    if (setting)
        return fail(CKPT_EINVAL, "its adapter has another %s: merge the adapters to average them",
                    setting);
    if (strcmp(ckpt_checkpoint_info(request->checkpoint)->run,
               ckpt_checkpoint_info(average->request->checkpoint)->run) != 0)
        store_warn(store_of(average),
                   "the adapters of several runs are averaged tensor by tensor, which is not the "
                   "mean of the models that they make: merge them for that");
    return CKPT_OK;
}

static int add_checkpoint(struct average *average, ckpt_checkpoint *checkpoint, size_t number)
{
    const struct export_request *first = average->request;
    struct export_request request = {checkpoint,         first->options,        first->destination,
                                     first->is_one_file, first->is_whole_state, first->bases,
                                     .op = first->op};
    struct export_tensors tensors = {0};
    int rc = export_request_read(&request);
    if (rc == CKPT_OK)
        rc = export_select(&tensors, &request, &request.arena);
    if (rc == CKPT_OK)
        rc = check_configs(average, &tensors, &request);
    if (rc == CKPT_OK)
        rc = export_bases_fill(&tensors, &request, &request.arena);
    if (rc == CKPT_OK)
        rc = add_other(average, &tensors, &request, number);
    if (rc == CKPT_OK)
        rc = check_adapter(average, &request);
    VEC_FREE(&tensors);
    export_request_free(&request);
    return rc == CKPT_OK ? rc : fail_within(rc, "cannot average %s", label_of(checkpoint).text);
}

static void warn_of_repeats(const struct average *average)
{
    const ckpt_export_options *options = average->request->options;
    for (size_t i = 0; i < options->average_count; i++) {
        const char *id = ckpt_checkpoint_info(options->average[i])->id;
        bool is_repeat = strcmp(id, ckpt_checkpoint_info(average->request->checkpoint)->id) == 0;
        for (size_t j = 0; j < i; j++)
            is_repeat |= strcmp(id, ckpt_checkpoint_info(options->average[j])->id) == 0;
        if (is_repeat)
            store_warn(store_of(average), "%s counts in the average each time that it is named",
                       label_of(options->average[i]).text);
    }
}

/* ---- Tensors that have no mean ---- */

struct comparison {
    uint8_t *bytes;
    atomic_bool *differs;
};

static int compare_piece(void *arg, uint64_t offset, void *bytes, size_t size)
{
    const struct comparison *comparison = arg;
    if (memcmp(comparison->bytes + offset, bytes, size) != 0)
        *comparison->differs = true;
    return CKPT_OK;
}

static int compare_window(atomic_bool *differs, const struct member *member, uint8_t *own,
                          uint64_t first, ckpt_op *op)
{
    const struct blend_term *term = member->blend.terms;
    ckpt_dtype dtype = term->range.entry->dtype;
    for (size_t i = 0; term && !*differs; i++, term = term->next) {
        ckpt_piece piece;
        uint64_t start = stored_range_piece(&piece, &term->range, first, COMPARED_ELEMENTS);
        *differs = term->range.entry->dtype != dtype;
        if (piece.count == 0 || *differs)
            continue;
        struct comparison comparison = {.differs = differs};
        comparison.bytes = own + (start - first) * ckpt_dtype_bits(dtype) / 8;
        piece.data = i < member->own_terms ? comparison.bytes : NULL;
        piece.stream = piece.data ? NULL : compare_piece;
        piece.stream_arg = &comparison;
        TRY(tensor_source_load(term->range.source, &piece, 1, op));
    }
    return CKPT_OK;
}

static int compare_terms(atomic_bool *differs, const struct member *member, ckpt_op *op)
{
    uint64_t count = export_tensor_count(member->tensor);
    uint8_t *own =
        mem_alloc(min_u64(count, COMPARED_ELEMENTS),
                  round_up(ckpt_dtype_bits(member->blend.terms->range.entry->dtype), 8) / 8);
    int rc = own ? CKPT_OK : CKPT_ENOMEM;
    for (uint64_t first = 0; first < count && !*differs && rc == CKPT_OK;
         first += COMPARED_ELEMENTS)
        rc = compare_window(differs, member, own, first, op);
    mem_free(own);
    return rc;
}

/* Whether the first checkpoint's tensor is the mean, as it is. */
static bool is_copy(const struct member *member)
{
    for (const struct blend_term *term = member->blend.terms; term; term = term->next)
        if (term->weight != member->blend.divisor)
            return false;
    uint64_t count = 0;
    for (const struct blend_term *term = member->blend.terms; term; term = term->next)
        count += term->range.count;
    return count == export_tensor_count(member->tensor) && !member->blend.updates;
}

static int settle_members(const struct average *average)
{
    const char *taken = NULL;
    size_t more = 0;
    for (size_t i = 0; i < average->tensors->count; i++) {
        const struct member *member = &average->members[i];
        struct export_tensor *tensor = member->tensor;
        if (is_copy(member) || (tensor->role == TENSOR_COUNTS && tensor->written.ndim == 0))
            continue;
        if (tensor->role == TENSOR_VALUES) {
            tensor->blend = arena_copy(average->arena, &member->blend, sizeof member->blend);
            TRY(tensor->blend ? CKPT_OK : CKPT_ENOMEM);
            continue;
        }
        const char *name = tensor->entry->name;
        if (map_get(&average->request->updates, name, strlen(name)))
            return fail(CKPT_EUNSUPPORTED, "cannot merge into '%.200s', which is quantized",
                        tensor->written.name);
        atomic_bool differs = false;
        TRY(compare_terms(&differs, member, average->request->op));
        if (differs && tensor->role == TENSOR_QUANTIZED)
            return fail(CKPT_EINVAL,
                        "cannot average '%.200s' (%s), which is quantized or sparse, and differs "
                        "between the checkpoints: leave it out with `only`, or save it as floats",
                        tensor->written.name, ckpt_dtype_name(tensor->entry->dtype));
        more += differs && taken;
        taken = differs && !taken ? tensor->written.name : taken;
    }
    if (taken)
        store_warn(store_of(average),
                   "took '%s'%s from %s alone: integers that differ have no mean", taken,
                   more ? " and others" : "", label_of(average->request->checkpoint).text);
    return CKPT_OK;
}

int average_plan(struct export_tensors *tensors, const struct export_request *request,
                 struct arena *arena)
{
    const ckpt_export_options *options = request->options;
    if (options->average_count == 0 && !export_merges(options))
        return CKPT_OK;
    struct arena scratch = {0};
    struct average average = {request, tensors,
                              arena_alloc(&scratch, tensors->count, sizeof *average.members),
                              .differing = json_object(), .arena = arena};
    int rc = average.members && average.differing ? add_first(&average, &scratch)
                                                  : fail(CKPT_ENOMEM, "out of memory");
    if (rc == CKPT_OK && options->average_count > 0)
        rc = configs_read(&average.configs, tensors, request);
    if (rc == CKPT_OK && !export_merges(options))
        rc = adapter_read_top_config(&average.adapter_config, request);
    for (size_t i = 0; i < options->average_count && rc == CKPT_OK; i++)
        rc = add_checkpoint(&average, options->average[i], i + 1);
    if (rc == CKPT_OK)
        rc = settle_members(&average);
    if (rc == CKPT_OK) {
        warn_of_repeats(&average);
        warn_of_settings(&average);
    }
    json_decref(average.configs);
    json_decref(average.differing);
    json_decref(average.adapter_config);
    map_free(&average.by_key);
    arena_free(&scratch);
    return rc;
}
