#include "engine/pipeline/manifest_reader.h"

#include "base/pool.h"

static int get_object(struct buffer *object, struct storage *io, const char *key,
                      const struct object_ref *expected, const cancel_flag *cancel)
{
    int rc = storage_get_all(io, key, expected ? expected->size : 0,
                             expected ? expected->size : OBJECT_MAX_BYTES, object, cancel);
    if (rc == CKPT_ENOTFOUND)
        return fail(CKPT_ECORRUPT, "it is missing");
    if (rc == CKPT_ELIMIT ||
        (rc == CKPT_OK && expected && !checksum_equal(envelope_checksum(object), expected->check)))
        return fail(CKPT_ECORRUPT, "it is not what was committed");
    return rc;
}

int manifest_reader_adopt(struct manifest_reader *out, struct storage *io, struct uid save,
                          const struct buffer *object)
{
    *out = (struct manifest_reader){0};
    int rc = root_decode(&out->top, object);
    out->stored_root = object_ref_of(object);
    if (rc == CKPT_OK && !uid_equal(out->top.save, save))
        rc = fail(CKPT_ECORRUPT, "it belongs to another save");
    if (rc == CKPT_OK && !(out->parts = mem_alloc(out->top.part_count, sizeof(struct part *))))
        rc = CKPT_ENOMEM;
    if (rc != CKPT_OK) {
        root_free(&out->top);
        return rc;
    }
    out->io = io;
    pthread_mutex_init(&out->lock, NULL);
    return CKPT_OK;
}

int manifest_reader_open(struct manifest_reader *out, struct storage *io, struct uid save,
                         const struct object_ref *expected, const cancel_flag *cancel)
{
    *out = (struct manifest_reader){0};
    struct object_key key = key_of_root(save);
    struct buffer object = {0};
    int rc = get_object(&object, io, key.text, expected, cancel);
    if (rc == CKPT_OK)
        rc = manifest_reader_adopt(out, io, save, &object);
    buffer_free(&object);
    return rc == CKPT_OK ? rc : fail_within(rc, "manifest %s", key.text);
}

struct part_read {
    struct manifest_reader *listed;
    const cancel_flag *cancel;
    VEC(uint32_t) ranks;
};

static int read_part(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    struct part_read *job = arg;
    struct manifest_reader *listed = job->listed;
    uint32_t rank = job->ranks.items[index];
    struct object_key key = key_of_part(listed->top.save, rank);
    struct buffer object = {0};
    int rc = get_object(&object, listed->io, key.text, &listed->top.parts[rank], job->cancel);
    struct part *read = rc == CKPT_OK ? mem_alloc(1, sizeof *read) : NULL;
    if (rc == CKPT_OK)
        rc = read ? part_decode(read, &object) : CKPT_ENOMEM;
    if (rc == CKPT_OK)
        listed->parts[rank] = read;
    else
        mem_free(read);
    buffer_free(&object);
    return rc == CKPT_OK ? rc : fail_within(rc, "manifest %s", key.text);
}

int manifest_reader_read_parts(struct manifest_reader *listed, const bool *wanted,
                               const cancel_flag *cancel)
{
    struct part_read job = {.listed = listed, .cancel = cancel};
    int rc = CKPT_OK;
    pthread_mutex_lock(&listed->lock);
    for (uint32_t rank = 0; rc == CKPT_OK && rank < listed->top.part_count; rank++)
        if ((!wanted || wanted[rank]) && !listed->parts[rank])
            rc = VEC_PUSH(&job.ranks, rank);
    if (rc == CKPT_OK)
        rc =
            parallel_for(job.ranks.count, storage_traits(listed->io)->concurrency, read_part, &job);
    pthread_mutex_unlock(&listed->lock);
    VEC_FREE(&job.ranks);
    return rc;
}

int manifest_reader_piece(const struct stored_piece **piece, const struct manifest_reader *listed,
                          const struct root_entry *entry, const struct tile *where)
{
    *piece = part_find(listed->parts[where->rank], &entry->entry, &where->area);
    if (*piece)
        return CKPT_OK;
    return fail(CKPT_ECORRUPT, "manifest %s: it lacks a piece of %s",
                key_of_part(listed->top.save, where->rank).text, entry_label(&entry->entry).text);
}

int manifest_reader_each_chunk(const struct manifest_reader *listed, chunk_visit_fn visit,
                               void *arg)
{
    for (size_t rank = 0; rank < listed->top.part_count; rank++) {
        const struct part *each = listed->parts[rank];
        for (size_t i = 0; each && i < each->piece_count; i++)
            for (size_t j = 0; j < each->pieces[i].chunk_count; j++)
                TRY(visit(arg, &each->pieces[i], &each->pieces[i].chunks[j]));
    }
    return CKPT_OK;
}

int manifest_reader_list_packs(struct pack_list *packs, const struct manifest_reader *listed)
{
    for (size_t rank = 0; rank < listed->top.part_count; rank++)
        for (size_t i = 0; listed->parts[rank] && i < listed->parts[rank]->pack_count; i++)
            TRY(VEC_PUSH(packs, listed->parts[rank]->packs[i]));
    packs->count = packs_sort_unique(packs->items, packs->count);
    return CKPT_OK;
}

int manifest_reader_open_whole(struct manifest_reader *out, struct storage *io, struct uid save,
                               const struct object_ref *expected, const cancel_flag *cancel)
{
    TRY(manifest_reader_open(out, io, save, expected, cancel));
    return manifest_reader_read_parts(out, NULL, cancel);
}

void manifest_reader_close(struct manifest_reader *listed)
{
    if (!listed->parts)
        return;
    for (size_t rank = 0; rank < listed->top.part_count; rank++) {
        if (listed->parts[rank])
            part_free(listed->parts[rank]);
        mem_free(listed->parts[rank]);
    }
    mem_free(listed->parts);
    root_free(&listed->top);
    pthread_mutex_destroy(&listed->lock);
    *listed = (struct manifest_reader){0};
}
