#include "engine/manifest/outline.h"

#include "base/text.h"

#include <string.h>

#define PER_RANK_PREFIX DESCRIPTION_PREFIX "rank/"

static int add_hash(struct name_set *names, struct checksum sum)
{
    uint64_t hash;
    memcpy(&hash, &sum, sizeof hash);
    bool repeats = names->count > 0 && names->items[names->count - 1] == hash;
    return repeats ? CKPT_OK : VEC_PUSH(names, hash);
}

/* A part is what a name has before its first '.' or '/': "model", "optimizer". */
int outline_add(struct outline *shape, const ckpt_entry *entry)
{
    const char *name = entry->name;
    if (entry->kind == CKPT_TENSOR) {
        struct checksum sum = checksum_of(name, strlen(name));
        if (entry->ndim > 1)
            sum = checksum_chain(
                sum, checksum_of(entry->shape + 1, (entry->ndim - 1) * sizeof(int64_t)));
        TRY(add_hash(&shape->tensors, sum));
    }
    if (text_starts_with(name, PER_RANK_PREFIX))
        name += strlen(PER_RANK_PREFIX);
    else if (entry_is_description(entry))
        return CKPT_OK;
    return add_hash(&shape->parts, checksum_of(name, strcspn(name, "./")));
}

static int compare_hashes(const void *a, const void *b)
{
    return COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

void outline_finish(struct outline *shape)
{
    VEC_SORT(&shape->tensors, compare_hashes);
    VEC_SORT(&shape->parts, compare_hashes);
}

int outline_of_root(struct outline *shape, const struct root *top)
{
    shape->tensors.count = shape->parts.count = 0;
    for (size_t i = 0; i < top->entry_count; i++)
        TRY(outline_add(shape, &top->entries[i].entry));
    outline_finish(shape);
    return CKPT_OK;
}

void outline_free(struct outline *shape)
{
    VEC_FREE(&shape->tensors);
    VEC_FREE(&shape->parts);
}

bool names_include(const struct name_set *all, const struct name_set *some)
{
    size_t at = 0;
    VEC_EACH (hash, some) {
        while (at < all->count && all->items[at] < *hash)
            at++;
        if (at == all->count || all->items[at] != *hash)
            return false;
    }
    return true;
}
