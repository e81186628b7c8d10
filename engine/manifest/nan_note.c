/* Building, merging and encoding the notes of NaN. */
#include "engine/manifest/nan_note.h"

#include <string.h>

/* Notes are copied by value, so the array is never changed in place. */
static int add_name(struct nan_note *note, const char *name, struct arena *arena)
{
    size_t at = 0;
    while (at < note->name_count && strcmp(note->names[at], name) < 0)
        at++;
    if (at == CKPT_MAX_NAN_NAMES || (at < note->name_count && strcmp(note->names[at], name) == 0))
        return CKPT_OK;
    size_t count = min_u64(note->name_count + 1, CKPT_MAX_NAN_NAMES);
    const char **names = arena_alloc(arena, count, sizeof *names);
    TRY(names ? CKPT_OK : CKPT_ENOMEM);
    for (size_t i = 0; i < count; i++)
        names[i] = i == at ? name : note->names[i - (i > at)];
    note->names = names;
    note->name_count = count;
    return CKPT_OK;
}

int nan_note_add(struct nan_note *note, const char *name, struct arena *arena)
{
    note->count++;
    return add_name(note, name, arena);
}

int nan_note_merge(struct nan_note *into, const struct nan_note *share, struct arena *arena)
{
    for (size_t i = 0; i < share->name_count; i++) {
        const char *name = arena_strdup(arena, share->names[i]);
        TRY(name ? add_name(into, name, arena) : CKPT_ENOMEM);
    }
    into->is_known |= share->is_known;
    into->count = max_u64(max_u64(into->count, share->count), into->name_count);
    return CKPT_OK;
}

void nan_note_encode(struct buffer *out, const struct nan_note *note)
{
    buffer_put_varint(out, note->count);
    buffer_put_varint(out, note->name_count);
    for (size_t i = 0; i < note->name_count; i++)
        buffer_put_text(out, note->names[i]);
}

struct nan_note nan_note_decode(struct cursor *in, struct arena *arena)
{
    struct nan_note note = {.is_known = true, .count = cursor_varint(in, CKPT_MAX_ENTRIES)};
    size_t count = cursor_varint(in, min_u64(note.count, CKPT_MAX_NAN_NAMES));
    for (size_t i = 0; i < count && in->status == CKPT_OK; i++) {
        const char *name = cursor_text(in, arena);
        if (cursor_require(in, strlen(name) <= CKPT_MAX_NAME_BYTES))
            in->status = add_name(&note, name, arena);
    }
    return note;
}
