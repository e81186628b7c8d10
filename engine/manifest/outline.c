/* Building and comparing outlines. */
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
int outline_add(struct outline *outline, const ckpt_entry *entry)
{
    const char *name = entry->name;
    if (entry->kind == CKPT_TENSOR) {
        struct checksum sum = checksum_of(name, strlen(name));
        if (entry->ndim > 1)
            sum = checksum_chain(
                sum, checksum_of(entry->shape + 1, (entry->ndim - 1) * sizeof(int64_t)));
        TRY(add_hash(&outline->tensors, sum));
    }
    if (text_starts_with(name, PER_RANK_PREFIX))
        name += strlen(PER_RANK_PREFIX);
    else if (entry_is_description(entry))
        return CKPT_OK;
    return add_hash(&outline->parts, checksum_of(name, strcspn(name, "./")));
}

static int compare_hashes(const void *a, const void *b)
{
    return COMPARE(*(const uint64_t *)a, *(const uint64_t *)b);
}

void outline_finish(struct outline *outline)
{
    VEC_SORT(&outline->tensors, compare_hashes);
    VEC_SORT(&outline->parts, compare_hashes);
}

int outline_of_root(struct outline *outline, const struct root *root)
{
    outline->tensors.count = outline->parts.count = 0;
    for (size_t i = 0; i < root->entry_count; i++)
        TRY(outline_add(outline, &root->entries[i].entry));
    outline_finish(outline);
    return CKPT_OK;
}

void outline_free(struct outline *outline)
{
    VEC_FREE(&outline->tensors);
    VEC_FREE(&outline->parts);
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
