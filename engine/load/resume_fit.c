/* Checking a resume's pieces. Each rank compares its own with the manifest's root, and marks the
 * entries that they name. The ranks then join their marks, so all of them reach the same decision
 * on what is left. */
#include "engine/load/resume_fit.h"

#include "base/text.h"
#include "engine/load/internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define OWN_BLOBS "chunkpoint/"

enum {
    NAMED_BYTES = 400 /* of a message, after which entries are only counted */
};

/* What is true of any rank. */
enum {
    GIVES_PIECES = 1 << 0,
    RESTORES = 1 << 1,
    REFUSES_UNUSED = 1 << 2
};

/* Entries for a message. */
struct mismatches {
    char text[ERROR_MESSAGE_SIZE];
    size_t count, named;
};

static void add_mismatch(struct mismatches *list, const ckpt_entry *entry, const char *detail)
{
    size_t size = strlen(list->text);
    list->count++;
    if (size < NAMED_BYTES)
        snprintf(list->text + size, sizeof list->text - size, "%s%s%s", list->named++ ? ", " : "",
                 entry_label(entry).text, detail);
}

static const char *name_mismatches(struct mismatches *list)
{
    size_t size = strlen(list->text);
    if (list->count > list->named)
        snprintf(list->text + size, sizeof list->text - size, " and %zu more",
                 list->count - list->named);
    return list->text;
}

/* A shape, a box or a range says what the piece wants, and `size` is then only its room. In
 * memory for a blob or file, a size of 0 means empty, as it does in a save. */
static bool is_known_by_size(const ckpt_piece *piece)
{
    bool has_size = piece->size || (piece->kind != CKPT_TENSOR && !piece->stream);
    return has_size && !piece->shape && !piece->extent && !(piece->flags & CKPT_PIECE_FLAT);
}

static int place_pieces(uint8_t *placed, const ckpt_checkpoint *checkpoint,
                        const ckpt_resume_options *options)
{
    const struct root *root = &checkpoint->manifest.root;
    bool allows_shorter = options->flags & CKPT_RESUME_ALLOW_SHORTER;
    struct mismatches resized = {0};
    for (size_t i = 0; i < options->piece_count; i++) {
        ckpt_piece piece;
        TRY(piece_read(&piece, options->pieces, i));
        int32_t rank = piece.flags & CKPT_PIECE_PER_RANK ? (int32_t)min_u64(piece.rank, INT32_MAX)
                                                         : CKPT_SHARED;
        const struct root_entry *entry = root_find(root, piece.kind, piece.name, rank);
        if (!entry)
            continue; /* a load refuses that */
        size_t index = (size_t)(entry - root->entries);
        placed[index / 8] |= 1 << index % 8;
        uint64_t saved = entry->entry.size;
        if (!is_known_by_size(&piece) || saved == piece.size ||
            (saved < piece.size && allows_shorter))
            continue;
        char sizes[80];
        snprintf(sizes, sizeof sizes, " with %" PRIu64 " bytes, not %" PRIu64, saved, piece.size);
        add_mismatch(&resized, &entry->entry, sizes);
    }
    if (resized.count == 0)
        return CKPT_OK;
    return fail(CKPT_EINVAL,
                "%s has %s: CKPT_RESUME_ALLOW_SHORTER loads a shorter entry into the start of its "
                "piece, and a CKPT_PIECE_FLAT piece takes part of a longer one",
                list_item_label(checkpoint->item).text, name_mismatches(&resized));
}

/* What a load would refuse on one rank must show before another has begun to fill its memory. */
static int try_load(ckpt_checkpoint *checkpoint, const ckpt_resume_options *options)
{
    ckpt_load *load;
    TRY(ckpt_load_begin(&load, checkpoint));
    int rc = ckpt_load_add(load, options->pieces, options->piece_count);
    ckpt_load_discard(load);
    return rc;
}

static void answer_with_union(void *arg, void *all, size_t size, uint32_t world_size)
{
    (void)arg;
    uint8_t *marks = all;
    for (size_t rank = 1; rank < world_size; rank++)
        for (size_t i = 0; i < size; i++)
            marks[i] |= marks[rank * size + i];
    for (size_t rank = 1; rank < world_size; rank++)
        memcpy(marks + rank * size, marks, size);
}

static int join_marks(uint8_t *placed, size_t size, struct group *group)
{
    for (size_t at = 0; group->comm.all_gather && at < size; at += GROUP_SLICE_BYTES)
        TRY(group_request(group, placed + at, min_u64(size - at, GROUP_SLICE_BYTES),
                          answer_with_union, NULL));
    return CKPT_OK;
}

/* Ranks that cannot reach each other can answer only for their own entries, and for those of ranks
 * that the job no longer has. */
static bool needs_place(const ckpt_entry *entry, const struct group *group)
{
    if (entry->kind == CKPT_BLOB && text_starts_with(entry->name, OWN_BLOBS))
        return false;
    return !group_lacks_collectives(group) || entry->rank == (int32_t)group->comm.rank ||
           entry->rank >= (int32_t)group->comm.world_size;
}

static int refuse_unused(const uint8_t *placed, const ckpt_checkpoint *checkpoint)
{
    struct mismatches unused = {0};
    for (size_t i = 0; i < ckpt_checkpoint_count(checkpoint); i++) {
        const ckpt_entry *entry = ckpt_checkpoint_entry(checkpoint, i);
        if (!(placed[i / 8] >> i % 8 & 1) && needs_place(entry, &checkpoint->run->group))
            add_mismatch(&unused, entry, "");
    }
    if (unused.count == 0)
        return CKPT_OK;
    return fail(CKPT_EINVAL,
                "%s has %s, which no piece names: add pieces, or pass CKPT_RESUME_ALLOW_UNUSED",
                list_item_label(checkpoint->item).text, name_mismatches(&unused));
}

int resume_fit_check(ckpt_checkpoint *checkpoint, const ckpt_resume_options *options)
{
    struct group *group = &checkpoint->run->group;
    size_t size = ckpt_checkpoint_count(checkpoint) / 8 + 1;
    uint8_t *placed = mem_alloc(size, 1);
    int rc = placed ? place_pieces(placed, checkpoint, options) : CKPT_ENOMEM;
    if (rc == CKPT_OK && options->piece_count > 0)
        rc = try_load(checkpoint, options);
    uint32_t all_flags = (options->piece_count > 0 ? GIVES_PIECES : 0) |
                         (options->restore ? RESTORES : 0) |
                         (options->flags & CKPT_RESUME_ALLOW_UNUSED ? 0 : REFUSES_UNUSED);
    rc = group_compare(group, rc, 0, &all_flags);
    if (rc == CKPT_OK && placed && all_flags == (GIVES_PIECES | REFUSES_UNUSED)) {
        rc = join_marks(placed, size, group);
        if (rc == CKPT_OK)
            rc = refuse_unused(placed, checkpoint);
    }
    mem_free(placed);
    return rc;
}
