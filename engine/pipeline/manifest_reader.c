/* Fetching a manifest's root and parts, each checked against the checksum that names it, where
 * there is one. */
#include "engine/pipeline/manifest_reader.h"

#include "base/pool.h"

static int get_object(struct buffer *object, struct storage *storage, const char *key,
                      const struct object_ref *expected, const cancel_flag *cancel)
{
    int rc = storage_get_all(storage, key, expected ? expected->size : 0,
                             expected ? expected->size : OBJECT_MAX_BYTES, object, cancel);
    if (rc == CKPT_ENOTFOUND)
        return fail(CKPT_ECORRUPT, "it is missing");
    if (rc == CKPT_ELIMIT ||
        (rc == CKPT_OK && expected && !checksum_equal(envelope_checksum(object), expected->check)))
        return fail(CKPT_ECORRUPT, "it is not what was committed");
    return rc;
}

int manifest_reader_open_bytes(struct manifest_reader *out, struct storage *storage,
                               struct uid save, const struct buffer *object)
{
    *out = (struct manifest_reader){0};
    int rc = root_decode(&out->root, object);
    out->stored_root = object_ref_of(object);
    if (rc == CKPT_OK && !uid_equal(out->root.save, save))
        rc = fail(CKPT_ECORRUPT, "it belongs to another save");
    if (rc == CKPT_OK && !(out->parts = mem_alloc(out->root.part_count, sizeof(struct part *))))
        rc = CKPT_ENOMEM;
    if (rc != CKPT_OK) {
        root_free(&out->root);
        return rc;
    }
    out->storage = storage;
    pthread_mutex_init(&out->lock, NULL);
    return CKPT_OK;
}

int manifest_reader_open(struct manifest_reader *out, struct storage *storage, struct uid save,
                         const struct object_ref *expected, const cancel_flag *cancel)
{
    *out = (struct manifest_reader){0};
    struct object_key key = key_of_root(save);
    struct buffer object = {0};
    int rc = get_object(&object, storage, key.text, expected, cancel);
    if (rc == CKPT_OK)
        rc = manifest_reader_open_bytes(out, storage, save, &object);
    buffer_free(&object);
    return rc == CKPT_OK ? rc : fail_within(rc, "manifest %s", key.text);
}

struct part_read {
    struct manifest_reader *manifest;
    const cancel_flag *cancel;
    VEC(uint32_t) ranks;
};

static int keep_part(struct manifest_reader *manifest, uint32_t rank, const struct buffer *object)
{
    struct part *read = mem_alloc(1, sizeof *read);
    int rc = read ? part_decode(read, object) : CKPT_ENOMEM;
    if (rc == CKPT_OK)
        manifest->parts[rank] = read;
    else
        mem_free(read);
    return rc;
}

int manifest_reader_add_part(struct manifest_reader *manifest, uint32_t rank,
                             const struct buffer *object)
{
    if (!checksum_equal(envelope_checksum(object), manifest->root.parts[rank].check))
        return fail(CKPT_ECORRUPT, "it is not what was committed");
    pthread_mutex_lock(&manifest->lock);
    int rc = manifest->parts[rank] ? CKPT_OK : keep_part(manifest, rank, object);
    pthread_mutex_unlock(&manifest->lock);
    return rc;
}

bool manifest_reader_has_part(struct manifest_reader *manifest, uint32_t rank)
{
    pthread_mutex_lock(&manifest->lock);
    bool has = manifest->parts[rank] != NULL;
    pthread_mutex_unlock(&manifest->lock);
    return has;
}

int manifest_reader_fetch_part(struct manifest_reader *manifest, struct storage *storage,
                               struct uid save, uint32_t rank, const cancel_flag *cancel)
{
    if (manifest_reader_has_part(manifest, rank))
        return CKPT_OK;
    struct object_key key = key_of_part(save, rank);
    struct buffer object = {0};
    int rc = get_object(&object, storage, key.text, &manifest->root.parts[rank], cancel);
    if (rc == CKPT_OK)
        rc = manifest_reader_add_part(manifest, rank, &object);
    buffer_free(&object);
    return rc == CKPT_OK ? rc : fail_within(rc, "manifest %s", key.text);
}

static int read_part(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    struct part_read *part_read = arg;
    struct manifest_reader *manifest = part_read->manifest;
    uint32_t rank = part_read->ranks.items[index];
    struct object_key key = key_of_part(manifest->root.save, rank);
    struct buffer object = {0};
    int rc = get_object(&object, manifest->storage, key.text, &manifest->root.parts[rank],
                        part_read->cancel);
    if (rc == CKPT_OK)
        rc = keep_part(manifest, rank, &object);
    buffer_free(&object);
    return rc == CKPT_OK ? rc : fail_within(rc, "manifest %s", key.text);
}

int manifest_reader_read_parts(struct manifest_reader *manifest, const bool *wanted,
                               const cancel_flag *cancel)
{
    struct part_read read = {.manifest = manifest, .cancel = cancel};
    int rc = CKPT_OK;
    pthread_mutex_lock(&manifest->lock);
    for (uint32_t rank = 0; rc == CKPT_OK && rank < manifest->root.part_count; rank++)
        if ((!wanted || wanted[rank]) && !manifest->parts[rank] &&
            root_has_part(&manifest->root, rank))
            rc = VEC_PUSH(&read.ranks, rank);
    if (rc == CKPT_OK)
        rc = parallel_for(read.ranks.count, storage_traits(manifest->storage)->concurrency,
                          read_part, &read);
    pthread_mutex_unlock(&manifest->lock);
    VEC_FREE(&read.ranks);
    return rc;
}

int manifest_reader_piece(const struct stored_piece **piece, const struct manifest_reader *manifest,
                          const struct root_entry *entry, const struct tile *where)
{
    *piece = part_find(manifest->parts[where->rank], &entry->entry, &where->region);
    if (*piece)
        return CKPT_OK;
    return fail(CKPT_ECORRUPT, "manifest %s: it lacks a piece of %s",
                key_of_part(manifest->root.save, where->rank).text,
                entry_label(&entry->entry).text);
}

int manifest_reader_each_row(const struct manifest_reader *manifest, row_visit_fn visit, void *arg)
{
    for (size_t rank = 0; rank < manifest->root.part_count; rank++) {
        const struct part *part = manifest->parts[rank];
        for (size_t i = 0; part && i < part->piece_count; i++) {
            const struct stored_piece *piece = &part->pieces[i];
            uint64_t local = 0;
            for (size_t j = 0; j < piece->chunk_count; local += piece->chunks[j++].raw_size)
                TRY(visit(arg, piece, &piece->chunks[j], local));
        }
    }
    return CKPT_OK;
}

struct link_visitor {
    chunk_visit_fn visit;
    void *arg;
};

static int visit_links(void *arg, const struct stored_piece *piece, const struct chunk *chunk,
                       uint64_t local)
{
    (void)local;
    const struct link_visitor *visitor = arg;
    for (size_t link = 0; link < chunk_link_count(chunk); link++)
        TRY(visitor->visit(visitor->arg, piece, chunk_link(chunk, link)));
    return CKPT_OK;
}

int manifest_reader_each_chunk(const struct manifest_reader *manifest, chunk_visit_fn visit,
                               void *arg)
{
    return manifest_reader_each_row(manifest, visit_links, &(struct link_visitor){visit, arg});
}

int manifest_reader_list_packs(struct pack_list *packs, const struct manifest_reader *manifest)
{
    for (size_t rank = 0; rank < manifest->root.part_count; rank++)
        for (size_t i = 0; manifest->parts[rank] && i < manifest->parts[rank]->pack_count; i++)
            TRY(VEC_PUSH(packs, manifest->parts[rank]->packs[i]));
    packs->count = packs_sort_unique(packs->items, packs->count);
    return CKPT_OK;
}

int manifest_reader_open_whole(struct manifest_reader *out, struct storage *storage,
                               struct uid save, const struct object_ref *expected,
                               const cancel_flag *cancel)
{
    TRY(manifest_reader_open(out, storage, save, expected, cancel));
    return manifest_reader_read_parts(out, NULL, cancel);
}

void manifest_reader_close(struct manifest_reader *manifest)
{
    if (!manifest->parts)
        return;
    for (size_t rank = 0; rank < manifest->root.part_count; rank++) {
        if (manifest->parts[rank])
            part_free(manifest->parts[rank]);
        mem_free(manifest->parts[rank]);
    }
    mem_free(manifest->parts);
    root_free(&manifest->root);
    pthread_mutex_destroy(&manifest->lock);
    *manifest = (struct manifest_reader){0};
}
