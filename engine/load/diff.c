/* Comparing two checkpoints by the addresses of their chunks, without reading any. */
#include "base/map.h"
#include "base/table.h"
#include "engine/formats/layout.h"
#include "engine/load/internal.h"

#include <string.h>

struct comparison {
    struct map before; /* from the bytes that a chunk covers to the chunk */
    struct buffer key;
    uint64_t changed, incomparable;
};

/* Chunks of ranges are comparable whenever they cover the same bytes; chunks of boxes, within one
 * box. */
static int name_bytes(struct buffer *key, const struct stored_piece *piece, uint64_t local,
                      uint32_t size)
{
    key->size = 0;
    if (!piece->region.extent) {
        region_encode(key, &piece->entry,
                      &(struct region){.start = piece->region.start + local, .size = size});
    } else {
        region_encode(key, &piece->entry, &piece->region);
        buffer_put_varint(key, local);
        buffer_put_varint(key, size);
    }
    return buffer_status(key);
}

static int remember(struct comparison *comparison, const struct chunk *chunk)
{
    return map_put(&comparison->before, comparison->key.data, comparison->key.size, chunk);
}

static int compare(struct comparison *comparison, const struct chunk *chunk)
{
    const struct chunk *before =
        map_get(&comparison->before, comparison->key.data, comparison->key.size);
    if (!before)
        comparison->incomparable += chunk->raw_size;
    else if (memcmp(&before->address, &chunk->address, sizeof chunk->address) != 0)
        comparison->changed += chunk->raw_size;
    return CKPT_OK;
}

static int each_chunk(struct comparison *comparison, const struct manifest_reader *manifest,
                      const struct root_entry *entry,
                      int (*visit)(struct comparison *comparison, const struct chunk *chunk))
{
    for (size_t i = 0; i < entry->tile_count; i++) {
        const struct stored_piece *piece;
        TRY(manifest_reader_piece(&piece, manifest, entry, &entry->tiles[i]));
        uint64_t local = 0;
        for (size_t j = 0; j < piece->chunk_count; local += piece->chunks[j++].raw_size) {
            TRY(name_bytes(&comparison->key, piece, local, piece->chunks[j].raw_size));
            TRY(visit(comparison, &piece->chunks[j]));
        }
    }
    return CKPT_OK;
}

static void add_row(ckpt_table *table, const ckpt_entry *entry, const char *change,
                    uint64_t changed)
{
    /* How an import's files were named and split is no part of what they held. */
    if (entry->kind == CKPT_BLOB && strcmp(entry->name, LAYOUT_BLOB) == 0)
        return;
    table_add_text(table, entry->name);
    table_add_text(table, kind_name(entry->kind));
    if (entry->rank == CKPT_SHARED)
        table_add_null(table);
    else
        table_add_integer(table, entry->rank);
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
    struct comparison comparison = {0};
    int rc = each_chunk(&comparison, from, before, remember);
    if (rc == CKPT_OK)
        rc = each_chunk(&comparison, to, after, compare);
    const char *change = comparison.changed        ? "changed"
                         : comparison.incomparable ? "resharded"
                                                   : "same";
    add_row(table, &after->entry, change, comparison.changed + comparison.incomparable);
    map_free(&comparison.before);
    buffer_free(&comparison.key);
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
