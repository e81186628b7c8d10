/* Opening stores, the life cycle of handles, fork, and the growth of formats and structs. */
#include "engine/object/envelope.h"
#include "tests/support/ranks.h"

#include <dirent.h>
#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

static ckpt_piece make_store(void)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_piece w = fixture_tensor("w", 200, 1);
    expect_ok(ckpt_run_save(run, 1, &w, 1, NULL));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    return w;
}

Test(handles, reading_never_creates_a_store)
{
    ckpt_store *store;
    ckpt_store_options options = {.struct_size = sizeof options, .flags = CKPT_STORE_MUST_EXIST};
    expect_error(ckpt_store_open(&store, scratch_path("store"), &options), CKPT_ENOTFOUND,
                 "no Chunkpoint store");
    cr_assert_null(store);
    options.flags = 0;
    expect_ok(ckpt_store_open(&store, scratch_path("store"), &options));
    ckpt_checkpoint *checkpoint;
    expect_error(ckpt_checkpoint_open(&checkpoint, store, "run"), CKPT_ENOTFOUND, "run");
    cr_assert_str_eq(fixture_steps(store, NULL), "");
    ckpt_store_close(store);
    cr_assert_neq(access(scratch_path("store"), F_OK), 0);
}

Test(handles, a_read_only_store_loads_and_is_never_written)
{
    ckpt_piece w = make_store();
    faults_reset();
    ckpt_store *store =
        fixture_store_with("store", (ckpt_store_options){.flags = CKPT_STORE_READ_ONLY});
    ckpt_run *run = fixture_run(store, "run");
    expect_ok(fixture_compare(store, "run", &w, 1));
    expect_error(ckpt_run_save(run, 2, &w, 1, NULL), CKPT_EACCESS, "read-only");
    fixture_flip(fixture_objects("store", "/pack-").paths[0], 0);
    expect_error(fixture_compare(store, "run", &w, 1), CKPT_ECORRUPT, "tensor \"w\"");
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    cr_assert_eq(faults_count(FAULT_PUT | FAULT_REMOVE, NULL), 0);
}

static void write_marker(uint8_t to_read, uint8_t to_write)
{
    struct buffer object = {0};
    envelope_begin(&object, OBJECT_MARKER);
    object.data[6] = to_read;
    buffer_put_varint(&object, to_write);
    expect_ok(envelope_seal(&object));
    scratch_remove(scratch_path("store/" KEY_MARKER));
    scratch_write(scratch_path("store/" KEY_MARKER), object.data, object.size);
    buffer_free(&object);
}

Test(handles, a_newer_format_is_refused_for_reading_or_only_for_writing)
{
    ckpt_piece w = make_store();
    write_marker(2, FORMAT_VERSION + 1);
    ckpt_store *store;
    expect_error(ckpt_store_open(&store, scratch_path("store"), NULL), CKPT_EVERSION, "upgrade");
    write_marker(1, FORMAT_VERSION + 1);
    faults_reset();
    store = fixture_store("store");
    expect_ok(fixture_compare(store, "run", &w, 1));
    ckpt_run *run;
    expect_error(ckpt_run_open(&run, store, "run", NULL), CKPT_EVERSION, "read but not change");
    expect_error(ckpt_store_remove(store, "run@1", 0), CKPT_EVERSION, "read but not change");
    ckpt_store_close(store);
    cr_assert_eq(faults_count(FAULT_PUT | FAULT_REMOVE, NULL), 0);
}

Test(handles, any_flipped_byte_gives_an_error_or_the_right_data)
{
    ckpt_piece w = make_store();
    const char *kinds[] = {KEY_MARKER, "log/", "/root", "/part-", "/pack-"};
    ckpt_store_options options = {.struct_size = sizeof options, .flags = CKPT_STORE_READ_ONLY};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        const char *path = fixture_objects("store", kinds[i]).paths[i == 1];
        size_t size = fixture_objects("store", path + strlen(scratch_path("store/"))).bytes,
               refused = 0;
        for (size_t at = 0; at < size; at++) {
            fixture_flip(path, (int64_t)at);
            ckpt_store *store;
            int rc = ckpt_store_open(&store, scratch_path("store"), &options);
            rc = rc == CKPT_OK ? fixture_compare(store, "run", &w, 1) : rc;
            cr_assert(rc == CKPT_OK || rc == CKPT_ECORRUPT || (i == 0 && rc == CKPT_EVERSION),
                      "byte %zu of %s: %s", at, path, ckpt_error_message());
            refused += rc != CKPT_OK;
            ckpt_store_close(store);
            fixture_flip(path, (int64_t)at);
        }
        const size_t expected[] = {2, size, size, size, w.size};
        cr_assert_eq(refused, expected[i], "%s: %zu of %zu", path, refused, size);
    }
}

Test(handles, structs_may_be_shorter_or_longer_than_this_release_knows)
{
    ckpt_store *store;
    ckpt_store_options older = {.struct_size = offsetof(ckpt_store_options, threads),
                                .staging_bytes = 1};
    expect_ok(ckpt_store_open(&store, scratch_path("store"), &older));
    ckpt_run *run = fixture_run(store, "run");
    struct {
        ckpt_piece piece;
        uint64_t added;
    } newer[] = {{fixture_tensor("a", 10, 1), 0}, {fixture_tensor("b", 20, 2), 1}};
    newer[0].piece.struct_size = newer[1].piece.struct_size = sizeof *newer;
    expect_error(ckpt_run_save(run, 1, &newer->piece, 2, NULL), CKPT_EUNSUPPORTED, "a field");
    newer[1].added = 0;
    ckpt_op *op;
    expect_ok(fixture_submit(&op, run, 1, &newer->piece, 2));
    expect_ok(ckpt_op_wait(op, CKPT_FOREVER));
    ckpt_progress progress = {.struct_size = offsetof(ckpt_progress, total_bytes),
                              .total_bytes = 7};
    expect_ok(ckpt_op_progress(&progress, op));
    cr_assert(progress.done_bytes == 30 && progress.total_bytes == 7);
    newer[0].piece.struct_size = 0;
    expect_error(ckpt_run_save(run, 2, &newer->piece, 1, NULL), CKPT_EINVAL, "struct_size");
    ckpt_op_close(op);
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

struct handles {
    ckpt_store *store;
    ckpt_run *run;
    ckpt_checkpoint *checkpoint;
    ckpt_save *save;
    ckpt_load *load;
    ckpt_op *op;
    ckpt_piece w;
};

static void open_handles(struct handles *all, int64_t step)
{
    all->store = fixture_store("store");
    all->run = fixture_run(all->store, "run");
    expect_ok(ckpt_run_checkpoint(&all->checkpoint, all->run, NULL));
    expect_ok(ckpt_load_begin(&all->load, all->checkpoint));
    expect_ok(fixture_submit(&all->op, all->run, step, &all->w, 1));
    expect_ok(ckpt_save_begin(&all->save, all->run, step + 1, NULL));
}

enum {
    HANDLE_KINDS = 6
};

static void close_handle(struct handles *all, unsigned which)
{
    if (which == 0)
        ckpt_store_close(all->store);
    else if (which == 1)
        expect_ok(ckpt_run_close(all->run));
    else if (which == 2)
        ckpt_checkpoint_close(all->checkpoint);
    else if (which == 3)
        ckpt_save_discard(all->save);
    else if (which == 4)
        ckpt_load_discard(all->load);
    else
        ckpt_op_close(all->op);
}

Test(handles, they_close_in_any_order)
{
    fixture_in_memory();
    struct handles all = {.w = make_store()};
    uint64_t seed = 1;
    for (int64_t step = 2; step < 30; step++) {
        open_handles(&all, step);
        unsigned order[HANDLE_KINDS] = {0, 1, 2, 3, 4, 5};
        for (size_t left = HANDLE_KINDS; left > 0; left--) {
            size_t at = fixture_random(&seed) % left;
            close_handle(&all, order[at]);
            order[at] = order[left - 1];
        }
    }
    ckpt_store *store = fixture_store("store");
    expect_ok(fixture_compare(store, "run@29", &all.w, 1));
    ckpt_store_close(store);
    for (unsigned which = 0; which < HANDLE_KINDS; which++)
        close_handle(&(struct handles){0}, which);
}

Test(handles, a_save_is_refused_once_its_run_is_closed)
{
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    ckpt_store_close(store);
    ckpt_save *save;
    expect_ok(ckpt_save_begin(&save, run, 1, NULL));
    expect_ok(ckpt_run_close(run));
    expect_error(ckpt_save_submit(NULL, save), CKPT_EINVAL, "has been closed");
}

static void use_inherited(const ckpt_comm *comm, void *arg)
{
    (void)comm;
    struct handles *all = arg;
    expect_error(ckpt_op_wait(all->op, CKPT_FOREVER), CKPT_EFORKED, "fork");
    expect_error(ckpt_run_wait(all->run, CKPT_FOREVER), CKPT_EFORKED, "fork");
    expect_error(ckpt_save_add(all->save, &all->w, 1), CKPT_EFORKED, "fork");
    expect_error(ckpt_save_submit(NULL, all->save), CKPT_EFORKED, "fork");
    expect_error(ckpt_load_add(all->load, &all->w, 1), CKPT_EFORKED, "fork");
    expect_error(ckpt_checkpoint_load(all->checkpoint, &all->w, 1), CKPT_EFORKED, "fork");
    expect_error(fixture_compare(all->store, "run", &all->w, 1), CKPT_EFORKED, "fork");
    for (unsigned which = 0; which < HANDLE_KINDS; which++)
        close_handle(all, which);

    /* Not through the fault backend, whose lock the parent may have held. */
    ckpt_store *store;
    expect_ok(ckpt_store_open(&store, scratch_path("store"), NULL));
    expect_ok(fixture_compare(store, "run@1", &all->w, 1));
    ckpt_run *run = fixture_run(store, "child");
    expect_ok(ckpt_run_save(run, 7, &all->w, 1, NULL));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

Test(handles, a_child_forked_during_a_save_can_only_open_the_store_again)
{
    struct handles all = {.w = make_store()};
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/root", .hang = true});
    open_handles(&all, 2);
    faults_await_hung(1);
    cr_assert_eq(ranks_as_processes(1, use_inherited, &all), 0);
    faults_release();
    expect_ok(ckpt_op_wait(all.op, CKPT_FOREVER));
    cr_assert_str_eq(fixture_steps(all.store, NULL), "7 1 2");
    for (unsigned which = 0; which < HANDLE_KINDS; which++)
        close_handle(&all, which);
}

static void share_store(const ckpt_comm *comm, void *arg)
{
    const char *name = scratch_format("run%u", comm->rank);
    ckpt_run *run = fixture_run(arg, name);
    ckpt_piece pieces[] = {fixture_tensor("same", 100 * KIB, 1), fixture_tensor("own", 100, 0)};
    for (int64_t step = 1; step <= 5; step++) {
        fixture_fill(pieces[1].data, 100, 100 * comm->rank + (uint64_t)step);
        expect_ok(fixture_submit(NULL, run, step, pieces, 2));
        expect_ok(ckpt_run_wait(run, CKPT_FOREVER));
        expect_ok(fixture_compare(arg, name, pieces, 2));
    }
    expect_ok(ckpt_run_close(run));
}

Test(handles, threads_share_a_store)
{
    ckpt_store *store = fixture_store("store");
    ranks_as_threads(4, share_store, store);
    cr_assert_str_eq(fixture_steps(store, "run3"), "1 2 3 4 5");
    ckpt_store_close(store);
}

static _Atomic int64_t heap_bytes;

static void *counting_resize(void *memory, size_t size)
{
    int64_t before = (int64_t)malloc_usable_size(memory);
    void *moved = realloc(memory, size);
    heap_bytes += moved ? (int64_t)malloc_usable_size(moved) - before : 0;
    return moved;
}

static void counting_release(void *memory)
{
    heap_bytes -= (int64_t)malloc_usable_size(memory);
    free(memory);
}

static int count_entries(const char *folder)
{
    int count = 0;
    DIR *entries = opendir(folder);
    while (entries && readdir(entries))
        count++;
    if (entries)
        closedir(entries);
    return count;
}

/* The log keeps a few hundred bytes for each checkpoint that there has ever been. */
Test(handles, a_thousand_saves_level_off_in_threads_descriptors_and_memory)
{
    ckpt_allocator_set(counting_resize, counting_release);
    int threads = count_entries("/proc/self/task"), descriptors = count_entries("/proc/self/fd");
    ckpt_store *store;
    expect_ok(ckpt_store_open(&store, scratch_path_in("/dev/shm", "store"), NULL));
    ckpt_rule last = {.struct_size = sizeof last, .kind = CKPT_KEEP_LAST, .count = 2};
    ckpt_run *run =
        fixture_run_with(store, "run", (ckpt_run_options){.rules = &last, .rule_count = 1});
    ckpt_piece w = fixture_tensor("w", 4 * KIB, 0);
    int64_t early_bytes = 0;
    for (int64_t step = 1; step <= 1000; step++) {
        fixture_fill(w.data, w.size, (uint64_t)step);
        expect_ok(fixture_submit(NULL, run, step, &w, 1));
        early_bytes = step == 100 ? heap_bytes : early_bytes;
    }
    expect_ok(ckpt_run_wait(run, CKPT_FOREVER));
    cr_assert_leq(count_entries("/proc/self/task"), threads + 8);
    cr_assert_leq(count_entries("/proc/self/fd"), descriptors + 32);
    cr_assert_lt(heap_bytes - early_bytes, 900 * 1024, "%ld bytes more",
                 (long)(heap_bytes - early_bytes));
    cr_assert_str_eq(fixture_steps(store, "run"), "999 1000");
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
    cr_assert_eq(heap_bytes, 0);
    cr_assert_leq(count_entries("/proc/self/fd"), descriptors);
}
