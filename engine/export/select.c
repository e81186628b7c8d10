/* Applying an export's `only`, `strip` and `dtype` to the tensors of a checkpoint. */
#include "engine/export/select.h"

#include "base/map.h"
#include "engine/formats/cast.h"
#include "engine/load/checkpoint.h"
#include "engine/store/warnings.h"
#include "engine/tensor/entry.h"

#include <chunkpoint/bindings.h>
#include <string.h>

struct selector {
    struct export_tensors *tensors;
    ckpt_checkpoint *checkpoint;
    const ckpt_export_options *options;
    const struct export_request *request;
    struct arena *arena;
    struct map seen; /* the addresses of the entries that the layout has placed */
    struct cast_rules casts;
};

static bool is_shared_tensor(const ckpt_entry *entry)
{
    return entry->kind == CKPT_TENSOR && entry->rank == CKPT_SHARED;
}

/* Entries are sorted, so equal prefixes are neighbours. */
static void list_prefixes(struct buffer *out, ckpt_checkpoint *checkpoint)
{
    enum {
        MOST_SHOWN = 16
    };
    const char *last = NULL;
    size_t last_size = 0, shown = 0;
    for (size_t i = 0; i < ckpt_checkpoint_count(checkpoint) && shown <= MOST_SHOWN; i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(checkpoint, i);
        size_t size = strcspn(entry->name, "./");
        size += entry->name[size] != '\0';
        if (!is_shared_tensor(entry) ||
            (last && size == last_size && !memcmp(last, entry->name, size)))
            continue;
        if (shown++ < MOST_SHOWN)
            buffer_printf(out, "%s'%.*s'", last ? ", " : "", (int)min_u64(size, 40), entry->name);
        else
            buffer_printf(out, " and more");
        last = entry->name;
        last_size = size;
    }
}

static bool takes_base(const struct export_request *request)
{
    return request->view.node || (request->options->flags & CKPT_EXPORT_WITH_BASE);
}

static bool takes(const char *prefix, const char *name)
{
    return ckpt_name_match(name, &prefix, 1) == CKPT_MATCH_WHOLE;
}

static int check_prefix(const struct export_request *request, const char *prefix)
{
    ckpt_checkpoint *checkpoint = request->checkpoint;
    VEC_EACH (tensor, &request->notes.frozen)
        if (takes_base(request) && takes(prefix, tensor->entry.name))
            return CKPT_OK;
    for (size_t i = 0; i < ckpt_checkpoint_count(checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(checkpoint, i);
        if (is_shared_tensor(entry) && takes(prefix, entry->name))
            return CKPT_OK;
    }
    struct buffer known = {0};
    list_prefixes(&known, checkpoint);
    ckpt_error_set(CKPT_ENOTFOUND, "no tensor's name starts with '%.200s'; %s%s", prefix,
                   known.size ? "the top-level prefixes are " : "the checkpoint has no tensors",
                   buffer_text(&known));
    buffer_free(&known);
    return CKPT_ENOTFOUND;
}

bool export_is_wanted(const ckpt_export_options *options, const char *name)
{
    return options->only_count == 0 ||
           ckpt_name_match(name, options->only, options->only_count) == CKPT_MATCH_WHOLE;
}

/* A lone file's name says nothing about a folder, unless it is one that libraries look for. */
const char *export_stem(const struct export_request *request, const struct weight_set *set,
                        struct arena *arena)
{
    const char *stem = set ? path_stem(arena, weight_set_path(set)) : DEFAULT_STEM;
    return stem && request->layout.lone_file && !path_stem_is_standard(stem) ? DEFAULT_STEM : stem;
}

static int add_tensor(struct selector *selector, struct export_tensor tensor, const char *name,
                      const ckpt_entry *like)
{
    ckpt_dtype cast;
    TRY(cast_rules_choose(&cast, &selector->casts, like));
    tensor.role = cast_rules_role(&selector->casts, like);
    struct header_tensor *written = &tensor.written;
    *written = (struct header_tensor){name,        like->dtype,     like->ndim,
                                      like->shape, written->offset, like->size};
    if (cast != like->dtype) {
        written->dtype = cast;
        written->size =
            like->size / (ckpt_dtype_bits(like->dtype) / 8) * (ckpt_dtype_bits(cast) / 8);
    }
    return VEC_PUSH(selector->tensors, tensor);
}

static int consider(struct selector *selector, struct export_tensor tensor)
{
    const ckpt_export_options *options = selector->options;
    const ckpt_entry *entry = tensor.entry;
    if (!export_is_wanted(options, entry->name))
        return CKPT_OK;
    size_t cut = tensor.set && !selector->request->is_one_file ? strlen(tensor.set->prefix) : 0;
    const char *rest = ckpt_name_strip(entry->name, options->strip);
    cut = max_u64(cut, (size_t)(rest - entry->name));
    if (rest != entry->name && !entry->name[cut])
        return fail(CKPT_EINVAL, "stripping '%s' leaves tensor '%s' without a name", options->strip,
                    entry->name);
    return add_tensor(selector, tensor, entry->name + cut, entry);
}

/* A program may have saved the layout again beside other tensors, so it is only a guide. */
static int choose_from_shard(struct selector *selector, const struct weight_set *set,
                             const struct layout_shard *shard)
{
    VEC_EACH (tensor, &shard->header.tensors) {
        char *name = mem_format("%s%s", set->prefix, tensor->name);
        if (!name)
            return CKPT_ENOMEM;
        const ckpt_entry *entry =
            ckpt_checkpoint_find(selector->checkpoint, CKPT_TENSOR, name, CKPT_SHARED);
        mem_free(name);
        uintptr_t key = (uintptr_t)entry;
        if (!entry || map_get(&selector->seen, &key, sizeof key))
            continue;
        TRY(map_mark(&selector->seen, &key, sizeof key));
        TRY(consider(selector,
                     (struct export_tensor){
                         .entry = entry, .written = *tensor, .set = set, .shard = shard}));
    }
    return CKPT_OK;
}

static int compare_naturally(const void *a, const void *b)
{
    const struct export_tensor *x = a, *y = b;
    if (x->stem != y->stem)
        return strcmp(x->stem, y->stem);
    return x->stem ? strverscmp(x->written.name, y->written.name)
                   : strverscmp(x->entry->name, y->entry->name);
}

static int choose_all(struct selector *selector, const struct layout *imported)
{
    VEC_EACH (set, &imported->sets)
        for (size_t i = 0; i < set->shard_count; i++)
            TRY(choose_from_shard(selector, set, &set->shards[i]));
    struct export_tensors *tensors = selector->tensors;
    size_t placed = tensors->count;
    for (size_t i = 0; i < ckpt_checkpoint_count(selector->checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(selector->checkpoint, i);
        uintptr_t key = (uintptr_t)entry;
        bool is_taken = selector->request->is_whole_state ? entry->kind == CKPT_TENSOR
                                                          : is_shared_tensor(entry);
        if (is_taken && !map_get(&selector->seen, &key, sizeof key))
            TRY(consider(selector, (struct export_tensor){.entry = entry}));
    }
    VEC_EACH (tensor, &selector->request->notes.frozen)
        if (takes_base(selector->request))
            TRY(consider(selector,
                         (struct export_tensor){.entry = &tensor->entry, .frozen = tensor}));
    if (tensors->count > placed)
        sort_items(tensors->items + placed, tensors->count - placed, sizeof *tensors->items,
                   compare_naturally);
    return CKPT_OK;
}

/* `part` is [name, first element, shape]. */
static int cut_part(struct export_tensor *tensor, ckpt_entry *like, struct arena *arena,
                    const json_t *part)
{
    uint64_t bytes = ckpt_dtype_bits(like->dtype) / 8, whole = like->size;
    tensor->first = (uint64_t)json_integer_value(json_array_get(part, 1));
    TRY(notes_read_shape(like, arena, json_array_get(part, 2)));
    bool inside = bytes > 0 && like->size <= whole && tensor->first <= (whole - like->size) / bytes;
    return inside ? CKPT_OK : fail_notes("part of a tensor");
}

static int choose_member(struct selector *selector, const char *stem, const char *name,
                         const json_t *from)
{
    const struct export_request *request = selector->request;
    const char *member = json_string_value(json_is_array(from) ? json_array_get(from, 0) : from);
    if (!member)
        return fail_notes("tensor");
    const char *stored = arena_format(selector->arena, "%s%s", request->view.prefix, member);
    if (!stored)
        return CKPT_ENOMEM;
    if (!export_is_wanted(selector->options, stored))
        return CKPT_OK;
    struct export_tensor tensor = {.stem = stem,
                                   .frozen = notes_find_frozen(&request->notes, stored)};
    TRY(notes_find_tensor(&tensor.entry, &request->notes, selector->checkpoint, stored));
    ckpt_entry like = *tensor.entry;
    if (json_is_array(from))
        TRY(cut_part(&tensor, &like, selector->arena, from));
    return add_tensor(selector, tensor, name, &like);
}

static int choose_weights(struct selector *selector, const json_t *model)
{
    const char *stem, *name;
    json_t *tensors, *from;
    json_object_foreach (json_object_get(model, "weights"), stem, tensors) {
        if (!path_is_contained(stem))
            return fail_notes("file");
        json_object_foreach (tensors, name, from)
            TRY(choose_member(selector, stem, name, from));
    }
    return CKPT_OK;
}

static int choose_model(struct selector *selector)
{
    TRY(choose_weights(selector, selector->request->view.node));
    TRY(choose_weights(selector, selector->request->view.base));
    if (selector->tensors->count == 0)
        return fail(CKPT_EINVAL, "no weight of the model '%s' is chosen",
                    selector->request->view.prefix);
    VEC_SORT(selector->tensors, compare_naturally);
    return CKPT_OK;
}

/* Names must differ within each set, or among all that go in one file. */
static int check_collisions(const struct selector *selector, struct map *owners)
{
    VEC_EACH (tensor, selector->tensors) {
        if (!selector->request->is_one_file && tensor != selector->tensors->items &&
            tensor->set != tensor[-1].set)
            map_free(owners);
        const char *name = tensor->written.name;
        const ckpt_entry *other = map_get(owners, name, strlen(name));
        if (other)
            return fail(CKPT_EINVAL, "stripping '%s' makes tensors '%s' and '%s' collide as '%s'",
                        selector->options->strip, other->name, tensor->entry->name, name);
        TRY(map_put(owners, name, strlen(name), tensor->entry));
    }
    return CKPT_OK;
}

static void warn_of_idle_options(const struct selector *selector)
{
    const ckpt_export_options *options = selector->options;
    bool stripped = false, castable = false, cast = false;
    VEC_EACH (tensor, selector->tensors) {
        stripped |= ckpt_name_strip(tensor->entry->name, options->strip) != tensor->entry->name;
        castable |= cast_supports(tensor->entry->dtype);
        cast |= tensor->written.dtype == options->dtype;
    }
    ckpt_store *store = checkpoint_store(selector->checkpoint);
    if (options->strip && *options->strip && !stripped)
        store_warn(store, "nothing was stripped: no exported tensor's name starts with '%s'",
                   options->strip);
    if (options->dtype && !castable)
        store_warn(store, "nothing was cast: no exported tensor is F16, BF16, F32 or F64");
    else if (options->dtype && !cast)
        store_warn(store, "nothing was cast to %s: the exported tensors need their precision",
                   ckpt_dtype_name(options->dtype));
}

int export_select(struct export_tensors *tensors, const struct export_request *request,
                  struct arena *arena)
{
    const ckpt_export_options *options = request->options;
    for (size_t i = 0; i < options->only_count && !request->is_whole_state; i++)
        TRY(check_prefix(request, options->only[i]));
    struct selector selector = {tensors, request->checkpoint, options, request, arena, {0}, {0}};
    struct cast_inputs inputs = {
        request->checkpoint, &request->layout,
        &request->notes,     request->view.prefix,
        request->op,         options->average_count > 0 || export_merges(options)};
    int rc = cast_rules_make(&selector.casts, &inputs, options->dtype);
    if (rc == CKPT_OK)
        rc = request->view.node ? choose_model(&selector) : choose_all(&selector, &request->layout);
    cast_rules_free(&selector.casts);
    map_free(&selector.seen);
    struct map owners = {0};
    if (rc == CKPT_OK && options->strip && !request->view.node)
        rc = check_collisions(&selector, &owners);
    map_free(&owners);
    if (rc == CKPT_OK)
        warn_of_idle_options(&selector);
    return rc;
}
