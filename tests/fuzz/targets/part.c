/* A manifest's part, of either version, whose rows point into the samples' packs. One that a commit
 * would take is loaded, and gives what its rows give when they are read one at a time. */
#include "engine/manifest/assemble.h"
#include "engine/pipeline/reader.h"
#include "tests/fuzz/harness/loading.h"
#include "tests/fuzz/harness/sample.h"

/* The part of one rank among several makes no checkpoint by itself. */
static bool stands_alone(const struct buffer *object)
{
    struct part listed;
    require_ok(part_decode(&listed, object));
    bool alone = listed.world_size == 1;
    part_free(&listed);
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
    static struct scratch own;
    uint64_t local = 0;
    for (size_t i = 0; i < piece->chunk_count; i++) {
        const struct chunk *row = &piece->chunks[i];
        if (reader_fetch_one(objects_storage(), row, false, &own, &(struct meter){0}) != CKPT_OK)
            return false;
        for (uint32_t at = 0; at < row->raw_size; at++)
            bytes[loading_position(&piece->entry, &piece->area, local++)] = own.decoded.data[at];
    }
    return true;
}

static bool read_entry(uint8_t *bytes, const struct root_entry *stored, void *arg)
{
    const struct part *listed = arg;
    for (size_t i = 0; i < listed->piece_count; i++)
        if (entry_compare(&listed->pieces[i], stored) == 0 &&
            !read_piece(bytes, &listed->pieces[i]))
            return false;
    return true;
}

static bool commit_and_load(struct part *listed, const struct buffer *object)
{
    struct description said = {.facts = {.base_run = "", .attachment = "", .step = listed->step}};
    struct assembly whole;
    require_ok(assembly_begin(&whole, listed->save, &said, 1));
    bool loads = assembly_add(&whole, 0, object) == CKPT_OK && assembly_finish(&whole) == CKPT_OK;
    if (loads) {
        sample_restore("/pack-");
        objects_put(key_of_part(listed->save, 0).text, object);
        loads = loading_check(&whole.top, read_entry, listed);
    }
    assembly_free(&whole);
    return loads;
}

static bool run(ckpt_bytes input)
{
    struct buffer object = {0}, twice = {0};
    struct part listed, again;
    fuzz_seal_versioned(&object, OBJECT_PART, input);
    bool loads = false;
    if (part_decode(&listed, &object) == CKPT_OK) {
        loads = commit_and_load(&listed, &object);
        require_ok(part_encode(&object, &listed));
        require_ok(part_decode(&again, &object));
        require_ok(part_encode(&twice, &again));
        require(fuzz_same(&object, &twice));
        part_free(&again);
        part_free(&listed);
    }
    buffer_free(&object);
    buffer_free(&twice);
    return loads;
}

const struct fuzz_target fuzz_part = {"part", seed, run};
