/* The capture, the memory that a save takes, and how chunks are packed. */
#include "tests/support/fixture.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    BUDGET = 16 << 20
};

/* The resident bytes of mappings that a child does not inherit, which are the library's buffers. */
static uint64_t buffer_bytes(void)
{
    FILE *maps = fopen("/proc/self/smaps", "re");
    uint64_t total = 0, resident = 0;
    char line[512];
    while (maps && fgets(line, sizeof line, maps)) {
        if (strncmp(line, "Rss:", 4) == 0)
            resident = strtoull(line + 4, NULL, 10) * KIB;
        if (strncmp(line, "VmFlags:", 8) == 0 && strstr(line, " dc"))
            total += resident;
    }
    if (maps)
        fclose(maps);
    return total;
}

Test(staging, the_values_at_the_call_are_stored)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece kept = fixture_tensor("w", 5 * MIB, 1), given = kept;
    for (int64_t step = 1; step <= 3; step++) {
        ((uint8_t *)kept.data)[step * MIB] ^= 1;
        given.data = malloc(kept.size);
        given.name = strdup("w");
        memcpy(given.data, kept.data, kept.size);
        if (step < 3) /* the last capture is free to skip the chunks that have not changed */
            faults_add((struct fault){.ops = FAULT_PUT, .hang = true});
        ckpt_op *op;
        expect_ok(fixture_submit(&op, run, step, &given, 1));
        explicit_bzero(given.data, given.size);
        free(given.data);
        free((char *)given.name);
        faults_release();
        expect_ok(fixture_finish(op));
        expect_ok(fixture_compare(store, "run", &kept, 1));
    }
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

/* Each word is its own offset, scrambled. */
static uint64_t word_at(uint64_t offset)
{
    return fixture_random(&offset);
}

static int supply(void *arg, uint64_t offset, void *bytes, size_t size)
{
    (void)arg;
    for (size_t at = 0; at < size; at += sizeof(uint64_t))
        memcpy((uint8_t *)bytes + at, &(uint64_t){word_at(offset + at)}, sizeof(uint64_t));
    return CKPT_OK;
}

static int compare(void *arg, uint64_t offset, void *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += sizeof(uint64_t))
        if (memcmp((uint8_t *)bytes + at, &(uint64_t){word_at(offset + at)}, sizeof(uint64_t)) != 0)
            return ckpt_error_set(CKPT_EINVAL, "wrong bytes");
    *(_Atomic uint64_t *)arg += size;
    return CKPT_OK;
}

static ckpt_piece large_blob(void)
{
    return (ckpt_piece){.struct_size = sizeof(ckpt_piece),
                        .name = "state",
                        .kind = CKPT_BLOB,
                        .size = 10 * BUDGET,
                        .stream = supply};
}

Test(staging, a_state_ten_times_the_budget_is_saved_within_it)
{
    ckpt_store *store =
        fixture_store_with("store", (ckpt_store_options){.staging_bytes = BUDGET, .threads = 8});
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece state = large_blob();
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, &state, 1));
    expect_ok(fixture_finish(op));
    uint64_t used = buffer_bytes(); /* a run keeps its buffers, so this is their peak */
    cr_assert(used > BUDGET / 4 && used <= BUDGET, "%zu bytes", (size_t)used);
    expect_ok(ckpt_run_close(run));
    cr_assert_eq(buffer_bytes(), 0);

    _Atomic uint64_t checked = 0;
    state.stream = compare;
    state.stream_arg = (void *)&checked;
    ckpt_checkpoint *checkpoint;
    expect_ok(ckpt_checkpoint_open(&checkpoint, store, "run"));
    expect_ok(ckpt_checkpoint_load(checkpoint, &state, 1));
    cr_assert_eq(checked, state.size);
    ckpt_checkpoint_close(checkpoint);
    ckpt_store_close(store);
}

Test(staging, a_failure_frees_a_caller_who_waits_for_room)
{
    ckpt_store *store = fixture_store_with("store", (ckpt_store_options){.staging_bytes = BUDGET});
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece state = large_blob();
    const char *keys[] = {"log/", "/pack-"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        faults_reset();
        faults_add((struct fault){.ops = FAULT_PUT, .key = keys[i], .status = CKPT_ENOSPACE});
        ckpt_op *op;
        expect_ok(fixture_submit(&op, run, 1, &state, 1));
        expect_error(fixture_finish(op), CKPT_ENOSPACE, keys[i]);
    }
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

Test(staging, a_copy_and_its_packs_lie_in_memory_that_a_child_does_not_inherit)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece w = fixture_tensor("w", 8 * MIB, 1);
    expect_ok(fixture_submit(NULL, run, 1, &w, 1));
    expect_ok(ckpt_run_wait(run, CKPT_FOREVER));
    cr_assert_geq(buffer_bytes(), 2 * w.size);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

static uint64_t stored_size(const char *folder, uint32_t flags, const ckpt_piece *w)
{
    ckpt_store *store = fixture_store_with(folder, (ckpt_store_options){.flags = flags});
    ckpt_run *run = fixture_run(store, "run");
    expect_ok(ckpt_run_save(run, 1, w, 1, NULL));
    expect_ok(fixture_compare(store, "run", w, 1));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    return fixture_objects(folder, "/pack-").bytes;
}

Test(staging, compression_can_be_turned_off)
{
    ckpt_piece w = fixture_tensor("w", MIB, 1);
    memset(w.data, 0, MIB / 2);
    cr_assert_lt(stored_size("on", 0, &w), MIB * 6 / 10);
    cr_assert_gt(stored_size("off", CKPT_STORE_NO_COMPRESSION, &w), MIB);
}

Test(staging, frozen_tensors_do_not_keep_the_packs_of_changing_ones)
{
    ckpt_store *store = fixture_store("store");
    ckpt_rule last = {.struct_size = sizeof last, .kind = CKPT_KEEP_LAST, .count = 1};
    ckpt_run *run =
        fixture_run_with(store, "run", (ckpt_run_options){.rules = &last, .rule_count = 1});
    ckpt_piece pieces[] = {fixture_tensor("frozen", MIB, 1), fixture_tensor("trained", MIB, 2)};
    pieces[0].flags = CKPT_PIECE_FROZEN;
    for (int64_t step = 1; step <= 2; step++) {
        fixture_fill(pieces[1].data, MIB, 10 + (uint64_t)step);
        expect_ok(ckpt_run_save(run, step, pieces, 2, NULL));
    }
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    cr_assert_lt(fixture_objects("store", "/pack-").bytes, 2 * MIB + KIB);
}

Test(staging, what_a_capture_copies_unhashed_after_a_change_is_still_not_written_again)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece pieces[] = {fixture_tensor("a", 4 * MIB, 1), fixture_tensor("b", 12 * MIB, 2)};
    expect_ok(ckpt_run_save(run, 1, pieces, 2, NULL));
    fixture_fill(pieces[0].data, 4 * MIB, 3);
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 2, pieces, 2));
    cr_assert_eq(fixture_progress(op).reused_bytes, 12 * MIB);
    expect_ok(fixture_compare(store, "run@2", pieces, 2));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

Test(staging, packs_shrink_towards_the_end_of_a_save_to_a_local_disk)
{
    ckpt_piece w = fixture_tensor("w", 21 * MIB, 1);
    stored_size("store", 0, &w);
    cr_assert_eq(fixture_objects("store", "/pack-").count, 3);
}
