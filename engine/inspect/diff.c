/* Comparing two checkpoints by the rows of their chunks. It reads only those that the rows cannot
 * tell apart. */
#include "base/map.h"
#include "base/table.h"
#include "engine/formats/layout.h"
#include "engine/inspect/streaming.h"

#include <string.h>

struct comparison {
    struct storage *storages[2];
    struct scratch scratches[2];
    struct map before; /* by position */
    uint64_t changed, incomparable;
};

static int remember(struct comparison *comparison, const struct chunk *chunk,
                    struct checksum position)
{
    return map_put(&comparison->before, &position, sizeof position, chunk);
}

static int compare_bytes(enum chunk_likeness *likeness, struct comparison *comparison,
                         const struct chunk *const chunks[2])
{
    struct scratch *scratches = comparison->scratches;
    for (size_t i = 0; i < 2; i++) {
        TRY(pages_reserve(&scratches[i].raw, CHUNK_BYTES));
        TRY(chain_read_one(scratches[i].raw.data, chunks[i],
                           &(struct link_source){link_from_storage, comparison->storages[i],
                                                 &scratches[i], &(struct meter){0}, NULL}));
    }
    int order = memcmp(scratches[0].raw.data, scratches[1].raw.data, chunks[0]->raw_size);
    *likeness = order == 0 ? CHUNKS_ARE_SAME : CHUNKS_DIFFER;
    return CKPT_OK;
}

static int compare(struct comparison *comparison, const struct chunk *chunk,
                   struct checksum position)
{
    const struct chunk *before = map_get(&comparison->before, &position, sizeof position);
    if (!before || before->raw_size != chunk->raw_size) {
        comparison->incomparable += chunk->raw_size;
        return CKPT_OK;
    }
    enum chunk_likeness likeness = chunk_compare(before, chunk);
    if (likeness == CHUNKS_MAY_BE_SAME)
        TRY(compare_bytes(&likeness, comparison, (const struct chunk *[]){before, chunk}));
    comparison->changed += likeness == CHUNKS_DIFFER ? chunk->raw_size : 0;
    return CKPT_OK;
}

static int each_chunk(struct comparison *comparison, const struct manifest_reader *manifest,
                      const struct root_entry *entry,
                      int (*visit)(struct comparison *comparison, const struct chunk *chunk,
                                   struct checksum position))
{
    for (size_t i = 0; i < entry->tile_count; i++) {
        const struct stored_piece *piece;
        TRY(manifest_reader_piece(&piece, manifest, entry, &entry->tiles[i]));
        uint64_t local = 0;
        for (size_t j = 0; j < piece->chunk_count; local += piece->chunks[j++].raw_size)
            TRY(visit(comparison, &piece->chunks[j],
                      chunk_position(&piece->entry, &piece->region, local)));
    }
    return CKPT_OK;
}

static void add_row(ckpt_table *table, const ckpt_entry *entry, const char *change,
                    uint64_t changed)
{
    /* How an import's files were named and split is no part of what they held. */
    if (entry->kind == CKPT_BLOB && strcmp(entry->name, LAYOUT_BLOB) == 0)
        return;
    table_add_entry(table, entry);
    table_add_text(table, change);
    table_add_integer(table, (int64_t)entry->size);
    table_add_integer(table, (int64_t)changed);
}

static int add_common(ckpt_table *table, const struct manifest_reader *from,
                      const struct root_entry *before, const struct manifest_reader *to,
                      const struct root_entry *after)
{
    if (!entry_same_type(&before->entry, &after->entry)) {
        add_row(table, &after->entry, "reshaped", after->entry.size);
        return CKPT_OK;
    }
    struct comparison comparison = {.storages = {from->storage, to->storage}};
    int rc = each_chunk(&comparison, from, before, remember);
    if (rc == CKPT_OK)
        rc = each_chunk(&comparison, to, after, compare);
    const char *change = comparison.changed        ? "changed"
                         : comparison.incomparable ? "resharded"
                                                   : "same";
    add_row(table, &after->entry, change, comparison.changed + comparison.incomparable);
    map_free(&comparison.before);
    scratch_free(&comparison.scratches[0]);
    scratch_free(&comparison.scratches[1]);
    return rc;
}

static int add_rows(ckpt_table *table, const struct manifest_reader *from,
                    const struct manifest_reader *to)
{
    for (size_t i = 0, j = 0; i < from->root.entry_count || j < to->root.entry_count;) {
        int order = i == from->root.entry_count ? 1
                    : j == to->root.entry_count
                        ? -1
                        : entry_compare(&from->root.entries[i], &to->root.entries[j]);
        if (order < 0)
            add_row(table, &from->root.entries[i].entry, "removed",
                    from->root.entries[i].entry.size);
        else if (order > 0)
            add_row(table, &to->root.entries[j].entry, "added", to->root.entries[j].entry.size);
        else
            TRY(add_common(table, from, &from->root.entries[i], to, &to->root.entries[j]));
        i += order <= 0;
        j += order >= 0;
    }
    return CKPT_OK;
}

int ckpt_checkpoint_diff(ckpt_table **table, ckpt_checkpoint *from, ckpt_checkpoint *to)
{
    static const char *const columns[] = {"name",   "kind",  "rank",
                                          "change", "bytes", "changed_bytes"};
    REQUIRE(table);
    *table = NULL;
    TRY(checkpoint_check(from));
    TRY(checkpoint_check(to));
    TRY(checkpoint_read_parts(from, NULL, NULL));
    TRY(checkpoint_read_parts(to, NULL, NULL));
    TRY(table_new(table, columns, COUNT_OF(columns)));
    return table_finish(table, add_rows(*table, &from->manifest, &to->manifest));
}
