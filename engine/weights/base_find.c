/* ckpt_base_find: the matching of base_match.h, for a binding that reads a base by itself. */
#include "base/table.h"
#include "engine/store/store.h"
#include "engine/tensor/entry.h"
#include "engine/weights/base_match.h"

#include <chunkpoint/bindings.h>

static int find(ckpt_table *found, const struct model_notes *notes, const ckpt_entry *held,
                size_t count, unsigned depth, struct arena *arena)
{
    const ckpt_entry **entries = arena_alloc(arena, count, sizeof(void *));
    ckpt_entry *checked = arena_alloc(arena, count, sizeof *checked);
    struct base_match *matches = arena_alloc(arena, notes->frozen.count, sizeof *matches);
    if (!entries || !checked || !matches)
        return CKPT_ENOMEM;
    for (size_t i = 0; i < count; i++) {
        checked[i] = held[i];
        entries[i] = &checked[i];
        REQUIRE(checked[i].name);
        if (checked[i].kind == CKPT_TENSOR)
            TRY(entry_validate(&checked[i]));
    }
    TRY(base_match_all(matches, notes, NULL, &(struct base_contents){entries, count, depth},
                       arena));
    for (size_t i = 0; i < notes->frozen.count; i++) {
        for (size_t j = 0; j < matches[i].count; j++) {
            table_add_text(found, notes->frozen.items[i].entry.name);
            table_add_text(found, matches[i].entries[j]->name);
            table_add_text(found, matches[i].mismatch);
        }
    }
    return CKPT_OK;
}

int ckpt_base_find(ckpt_table **found, const char *notes, const ckpt_entry *held, size_t count,
                   unsigned depth)
{
    static const char *const columns[] = {"name", "entry", "misfit"};
    REQUIRE(found);
    *found = NULL;
    REQUIRE(notes);
    if (count > 0)
        REQUIRE(held);
    TRY(table_new(found, columns, COUNT_OF(columns)));
    struct model_notes model_notes = {0};
    int rc = notes_parse(&model_notes, notes);
    if (rc == CKPT_OK)
        rc = find(*found, &model_notes, held, count, depth, &model_notes.arena);
    notes_free(&model_notes);
    return table_finish(found, rc);
}
