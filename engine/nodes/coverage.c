/* Sending rank 0 each rank's regions, or after a mismatch its replicas, for it to assemble. */
#include "engine/nodes/coverage.h"

#include "engine/pipeline/manifest_reader.h"

static const struct description whole = {.run = "", .metadata = ""};

/* The first holder of a piece speaks for them all. */
static void declare(struct buffer *out, const struct plan *plan, enum piece_class piece_class)
{
    VEC_EACH (source, &plan->sources) {
        if (class_of(source) != piece_class || source->holders.index != 0)
            continue;
        entry_encode(out, &source->entry);
        region_encode(out, &source->entry, &source->region);
    }
}

static int add_declarations(struct assembly *assembly, uint32_t rank, struct cursor *in,
                            struct arena *arena)
{
    while (in->left > 0 && in->status == CKPT_OK) {
        ckpt_entry entry;
        struct region region;
        entry_decode(in, &entry, arena);
        region_decode(in, &region, &entry, arena);
        TRY(in->status == CKPT_OK ? assembly_add_region(assembly, rank, &entry, &region) : CKPT_OK);
    }
    return cursor_finish(in);
}

static int add_replicas(struct assembly *assembly, uint32_t sender, struct cursor *in,
                        struct arena *arena)
{
    (void)sender;
    while (in->left > 0 && in->status == CKPT_OK) {
        struct replica replica;
        uint32_t rank = cursor_u32(in);
        cursor_get(in, &replica.key, sizeof replica.key);
        cursor_get(in, &replica.contents, sizeof replica.contents);
        replica.name = cursor_text(in, arena);
        TRY(assembly_add_replica(assembly, rank, &replica));
    }
    return cursor_finish(in);
}

typedef int (*add_fn)(struct assembly *assembly, uint32_t rank, struct cursor *in,
                      struct arena *arena);

static int assemble(struct assembly *assembly, const struct buffer *by_rank, uint32_t world_size,
                    add_fn add)
{
    assembly_free(assembly);
    TRY(assembly_begin(assembly, (struct uid){0}, &whole, world_size));
    for (uint32_t rank = 0; rank < world_size; rank++) {
        TRY(buffer_status(&by_rank[rank]));
        struct arena arena = {0};
        struct cursor in = cursor_over(by_rank[rank].data, by_rank[rank].size);
        int rc = add(assembly, rank, &in, &arena);
        arena_free(&arena);
        TRY(rc);
    }
    return assembly_finish(assembly);
}

/* Frees `own`. */
static int assemble_together(struct assembly *assembly, struct group *group, int status,
                             struct buffer *own, add_fn add)
{
    struct buffer *by_rank;
    int rc = group_gather(&by_rank, group, status, own);
    if (rc == CKPT_OK)
        rc = group_agree(group, by_rank ? assemble(assembly, by_rank, group->comm.world_size, add)
                                        : CKPT_OK);
    group_free_gathered(by_rank, group);
    buffer_free(own);
    return rc;
}

int coverage_check(struct coverage *coverage, struct group *group, const struct plan *plan)
{
    struct checksum digests[PIECE_CLASSES];
    uint32_t changed = 0;
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES; piece_class++) {
        digests[piece_class] = class_digest(plan, piece_class);
        changed |= (uint32_t)!checksum_equal(digests[piece_class], coverage->digests[piece_class])
                   << piece_class;
    }
    TRY(group_compare(group, CKPT_OK, 0, &changed));
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES; piece_class++) {
        if (!(changed >> piece_class & 1))
            continue;
        struct buffer own = {0};
        declare(&own, plan, piece_class);
        coverage->digests[piece_class] = (struct checksum){0};
        TRY(assemble_together(&coverage->joined[piece_class], group, CKPT_OK, &own,
                              add_declarations));
        coverage->digests[piece_class] = digests[piece_class];
    }
    return CKPT_OK;
}

int coverage_describe(struct outline *outline, uint64_t *logical_bytes,
                      const struct coverage *coverage)
{
    outline_free(outline);
    *logical_bytes = 0;
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES; piece_class++) {
        const struct root *root = &coverage->joined[piece_class].root;
        *logical_bytes += root->description.summary.logical_bytes;
        for (size_t i = 0; i < root->entry_count; i++)
            TRY(outline_add(outline, &root->entries[i].entry));
    }
    outline_finish(outline);
    return CKPT_OK;
}

void coverage_free(struct coverage *coverage)
{
    for (enum piece_class piece_class = 0; piece_class < PIECE_CLASSES; piece_class++)
        assembly_free(&coverage->joined[piece_class]);
}

static void put_replicas(struct buffer *out, const struct part *part)
{
    for (const struct replica *replica = part->replicas;
         replica && replica < part->replicas + part->replica_count; replica++) {
        buffer_put_u32(out, part->rank);
        buffer_put(out, &replica->key, sizeof replica->key);
        buffer_put(out, &replica->contents, sizeof replica->contents);
        buffer_put_text(out, replica->name);
    }
}

int coverage_name_differing(struct group *group, ckpt_store *disk, struct uid save)
{
    struct manifest_reader manifest = {0};
    struct buffer own = {0};
    int rc =
        disk ? manifest_reader_open_whole(&manifest, disk->storage, save, NULL, NULL) : CKPT_OK;
    for (size_t rank = 0; rc == CKPT_OK && rank < manifest.root.part_count; rank++)
        if (manifest.parts[rank])
            put_replicas(&own, manifest.parts[rank]);
    manifest_reader_close(&manifest);
    struct assembly assembly = {0};
    rc = assemble_together(&assembly, group, rc, &own, add_replicas);
    assembly_free(&assembly);
    return rc != CKPT_OK ? rc : fail(CKPT_EINVAL, "the nodes hold different copies of a piece");
}
