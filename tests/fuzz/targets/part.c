/* A manifest's part, of either version, whose rows point into the samples' packs. One that a commit
 * would take is loaded, and gives what its rows give when they are read one at a time. */
#include "engine/manifest/assemble.h"
#include "engine/pipeline/reader.h"
#include "tests/fuzz/harness/loading.h"
#include "tests/fuzz/harness/sample.h"

/* The part of one rank among several makes no checkpoint by itself. */
static bool stands_alone(const struct buffer *object)
{
    struct part part;
    require_ok(part_decode(&part, object));
    bool alone = part.world_size == 1;
    part_free(&part);
    return alone;
}

static void seed_from(struct buffer_list *seeds, const struct sample_objects *objects)
{
    VEC_EACH (object, objects)
        if (sample_is(object, OBJECT_PART) && stands_alone(&object->bytes))
            seed_put_versioned(seeds_add(seeds), &object->bytes);
}

static void seed(struct buffer_list *seeds)
{
    seed_from(seeds, sample_store());
    seed_from(seeds, sample_first_store());
}

static bool read_piece(uint8_t *bytes, const struct stored_piece *piece)
{
    static struct scratch scratch;
    uint64_t local = 0;
    for (size_t i = 0; i < piece->chunk_count; i++) {
        const struct chunk *chunk = &piece->chunks[i];
        if (reader_fetch_one(objects_storage(), chunk, false, &scratch, &(struct meter){0}) !=
            CKPT_OK)
            return false;
        for (uint32_t at = 0; at < chunk->raw_size; at++)
            bytes[loading_position(&piece->entry, &piece->region, local++)] =
                scratch.decoded.data[at];
    }
    return true;
}

static bool read_entry(uint8_t *bytes, const struct root_entry *stored, void *arg)
{
    const struct part *part = arg;
    for (size_t i = 0; i < part->piece_count; i++)
        if (entry_compare(&part->pieces[i], stored) == 0 && !read_piece(bytes, &part->pieces[i]))
            return false;
    return true;
}

static bool commit_and_load(struct part *part, const struct buffer *object)
{
    struct description description = {
        .summary = {.base_run = "", .attachment = "", .step = part->step}};
    struct assembly assembly;
    require_ok(assembly_begin(&assembly, part->save, &description, 1));
    bool loads =
        assembly_add(&assembly, 0, object) == CKPT_OK && assembly_finish(&assembly) == CKPT_OK;
    if (loads) {
        sample_restore("/pack-");
        objects_put(key_of_part(part->save, 0).text, object);
        loads = loading_check(&assembly.root, read_entry, part);
    }
    assembly_free(&assembly);
    return loads;
}

static bool run(ckpt_bytes input)
{
    struct buffer object = {0}, twice = {0};
    struct part part, again;
    fuzz_seal_versioned(&object, OBJECT_PART, input);
    bool loads = false;
    if (part_decode(&part, &object) == CKPT_OK) {
        loads = commit_and_load(&part, &object);
        require_ok(part_encode(&object, &part));
        require_ok(part_decode(&again, &object));
        require_ok(part_encode(&twice, &again));
        require(fuzz_same(&object, &twice));
        part_free(&again);
        part_free(&part);
    }
    buffer_free(&object);
    buffer_free(&twice);
    return loads;
}

const struct fuzz_target fuzz_part = {"part", seed, run};
