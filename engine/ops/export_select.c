/* Applying an export's `only`, `strip` and `dtype` to the tensors of a checkpoint. */
#include "engine/ops/export_select.h"

#include "base/map.h"
#include "base/text.h"
#include "engine/formats/cast.h"
#include "engine/ops/inline.h"

#include <string.h>

typedef struct selector {
    tensor_choice *chosen;
    ckpt_checkpoint *checkpoint;
    const ckpt_export_options *options;
    bool merged;
    map seen; /* the addresses of the entries that the layout has placed */
} selector;

static bool is_shared_tensor(const ckpt_entry *entry)
{
    return entry->kind == CKPT_TENSOR && entry->rank == CKPT_SHARED;
}

/* Entries are sorted, so equal prefixes are neighbours. */
static void list_prefixes(buffer *out, ckpt_checkpoint *checkpoint)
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

static int check_prefix(ckpt_checkpoint *checkpoint, const char *prefix)
{
    for (size_t i = 0; i < ckpt_checkpoint_count(checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(checkpoint, i);
        if (is_shared_tensor(entry) && text_starts_with(entry->name, prefix))
            return CKPT_OK;
    }
    buffer known = {0};
    list_prefixes(&known, checkpoint);
    ckpt_error_set(CKPT_ENOTFOUND, "no tensor's name starts with '%s'; %s%s", prefix,
                   known.size ? "the top-level prefixes are " : "the checkpoint has no tensors",
                   buffer_text(&known));
    buffer_free(&known);
    return CKPT_ENOTFOUND;
}

static bool is_wanted(const ckpt_export_options *options, const char *name)
{
    for (size_t i = 0; i < options->only_count; i++)
        if (text_starts_with(name, options->only[i]))
            return true;
    return options->only_count == 0;
}

static bool is_stripped(const ckpt_export_options *options, const char *name)
{
    return options->strip && text_starts_with(name, options->strip);
}

static int consider(selector *state, chosen_tensor tensor)
{
    const ckpt_export_options *options = state->options;
    const ckpt_entry *entry = tensor.entry;
    if (!is_wanted(options, entry->name))
        return CKPT_OK;
    size_t cut = tensor.set && !state->merged ? strlen(tensor.set->prefix) : 0;
    if (is_stripped(options, entry->name))
        cut = max_u64(cut, strlen(options->strip));
    if (is_stripped(options, entry->name) && !entry->name[cut] && *options->strip)
        return fail(CKPT_EINVAL, "stripping '%s' leaves tensor '%s' without a name", options->strip,
                    entry->name);
    header_tensor *written = &tensor.written;
    *written = (header_tensor){entry->name + cut, entry->dtype,    entry->ndim,
                               entry->shape,      written->offset, entry->size};
    if (options->dtype && cast_supports(entry->dtype)) {
        written->dtype = options->dtype;
        written->size = entry->size / (ckpt_dtype_bits(entry->dtype) / 8) *
                        (ckpt_dtype_bits(options->dtype) / 8);
    }
    return VEC_PUSH(state->chosen, tensor);
}

/* A program may have saved the layout again beside other tensors, so it is only a guide. */
static int choose_from_shard(selector *state, const weight_set *set, const layout_shard *shard)
{
    VEC_EACH (tensor, &shard->header.tensors) {
        char *name = mem_format("%s%s", set->prefix, tensor->name);
        if (!name)
            return CKPT_ENOMEM;
        const ckpt_entry *entry =
            ckpt_checkpoint_find(state->checkpoint, CKPT_TENSOR, name, CKPT_SHARED);
        mem_free(name);
        uintptr_t key = (uintptr_t)entry;
        if (!entry || map_get(&state->seen, &key, sizeof key))
            continue;
        TRY(map_mark(&state->seen, &key, sizeof key));
        TRY(consider(state, (chosen_tensor){entry, *tensor, set, shard}));
    }
    return CKPT_OK;
}

static int compare_naturally(const void *a, const void *b)
{
    return strverscmp(((const chosen_tensor *)a)->entry->name,
                      ((const chosen_tensor *)b)->entry->name);
}

static int choose_all(selector *state, const layout *imported)
{
    VEC_EACH (set, &imported->sets)
        for (size_t i = 0; i < set->shard_count; i++)
            TRY(choose_from_shard(state, set, &set->shards[i]));
    tensor_choice *chosen = state->chosen;
    size_t placed = chosen->count;
    for (size_t i = 0; i < ckpt_checkpoint_count(state->checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(state->checkpoint, i);
        uintptr_t key = (uintptr_t)entry;
        if (is_shared_tensor(entry) && !map_get(&state->seen, &key, sizeof key))
            TRY(consider(state, (chosen_tensor){.entry = entry}));
    }
    if (chosen->count > placed)
        sort_items(chosen->items + placed, chosen->count - placed, sizeof *chosen->items,
                   compare_naturally);
    return CKPT_OK;
}

/* Names must differ within each set, or among all that are merged. */
static int check_collisions(const selector *state, map *owners)
{
    VEC_EACH (tensor, state->chosen) {
        if (!state->merged && tensor != state->chosen->items && tensor->set != tensor[-1].set)
            map_free(owners);
        const char *name = tensor->written.name;
        const ckpt_entry *other = map_get(owners, name, strlen(name));
        if (other)
            return fail(CKPT_EINVAL, "stripping '%s' makes tensors '%s' and '%s' collide as '%s'",
                        state->options->strip, other->name, tensor->entry->name, name);
        TRY(map_put(owners, name, strlen(name), tensor->entry));
    }
    return CKPT_OK;
}

static void warn_of_idle_options(const selector *state)
{
    const ckpt_export_options *options = state->options;
    bool stripped = false, castable = false;
    VEC_EACH (tensor, state->chosen) {
        stripped |= is_stripped(options, tensor->entry->name);
        castable |= cast_supports(tensor->entry->dtype);
    }
    ckpt_store *store = checkpoint_store(state->checkpoint);
    if (options->strip && !stripped)
        store_warn(store, "nothing was stripped: no exported tensor's name starts with '%s'",
                   options->strip);
    if (options->dtype && !castable)
        store_warn(store, "nothing was cast: no exported tensor is F16, BF16, F32 or F64");
}

int export_select(tensor_choice *chosen, ckpt_checkpoint *checkpoint, const layout *imported,
                  const ckpt_export_options *options, bool merged)
{
    for (size_t i = 0; i < options->only_count; i++)
        TRY(check_prefix(checkpoint, options->only[i]));
    selector state = {chosen, checkpoint, options, merged, {0}};
    int rc = choose_all(&state, imported);
    map_free(&state.seen);
    map owners = {0};
    if (rc == CKPT_OK && options->strip)
        rc = check_collisions(&state, &owners);
    map_free(&owners);
    if (rc == CKPT_OK)
        warn_of_idle_options(&state);
    return rc;
}
