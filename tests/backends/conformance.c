/* The contract of <chunkpoint/backend.h>, checked on every backend that can write.
 *
 * To add a backend, write a function that gives the address of a fresh, empty store, and name it
 * in CONFORMS. */
#include "backends/call.h"
#include "backends/posix/internal.h"
#include "backends/posix/posix.h"
#include "backends/registry.h"
#include "base/pool.h"
#include "tests/backends/memory.h"
#include "tests/backends/objects.h"
#include "tests/support/minio.h"

#include <linux/magic.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *disk_address(void)
{
    return scratch_path("new/store");
}

static const char *tmpfs_address(void)
{
    return scratch_format("file://%s", scratch_path_in("/dev/shm", "store"));
}

static int open_as_shared(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                          const ckpt_call *call)
{
    TRY(posix_ops.open(self, traits, address + strlen("shared://"), arg, call));
    ((struct posix_store *)*self)->local = false;
    return CKPT_OK;
}

/* A local folder, handled with all the care that a network filesystem gets. */
static const char *shared_address(void)
{
    ckpt_backend_ops ops = posix_ops;
    ops.open = open_as_shared;
    expect_ok(ckpt_backend_register("shared", &ops, NULL));
    return scratch_format("shared://%s", scratch_path_in("/dev/shm", "store"));
}

static const char *memory_address(void)
{
    expect_ok(ckpt_backend_register("memory", &memory_ops, memory_new_store()));
    return "memory://store";
}

static const char *s3_address(void)
{
    return minio_address();
}

static const char *address;
static struct storage *io;

#define ON(backend, behaviour)             \
    Test(conformance_##backend, behaviour) \
    {                                      \
        address = backend##_address();     \
        io = objects_open(address);        \
        behaviour();                       \
        storage_close(io);                 \
    }

#define CONFORMS(behaviour)      \
    static void behaviour(void); \
    ON(disk, behaviour)          \
    ON(tmpfs, behaviour)         \
    ON(shared, behaviour)        \
    ON(memory, behaviour)        \
    ON(s3, behaviour)            \
    ON(seaweedfs, behaviour)     \
    static void behaviour(void)

static bool is_on_seaweedfs(void)
{
    return strcmp(criterion_current_suite->name, "conformance_seaweedfs") == 0;
}

static bool is_on_smb(void)
{
    struct statfs info;
    return statfs(scratch_path(""), &info) == 0 && (uint32_t)info.f_type == SMB2_SUPER_MAGIC;
}

static void expect_keys(const char *prefix, const char *after, const char *keys)
{
    const char *listed = objects_keys(io, prefix, after);
    cr_assert_str_eq(listed, keys, "'%s' after '%s' gave '%s', not '%s'", prefix, after, listed,
                     keys);
}

static void expect_absent(const char *key)
{
    char byte;
    size_t got;
    uint64_t size;
    expect_error(storage_get(io, key, 0, &byte, 1, &got, NULL), CKPT_ENOTFOUND, key);
    expect_error(storage_get(io, key, 0, &byte, 0, &got, NULL), CKPT_ENOTFOUND, key);
    expect_error(storage_stat(io, key, &size, NULL), CKPT_ENOTFOUND, key);
}

CONFORMS(a_new_store_is_empty)
{
    expect_keys("", "", "");
    expect_keys("log/", "log/1", "");
    expect_absent("log/0/1");
    expect_ok(objects_remove(io, "log/0/1"));
    expect_ok(storage_clear_debris(io, "", 0, NULL));
    uint64_t space;
    expect_ok(storage_free_space(io, &space, NULL));
    cr_assert_gt(space, 0);
}

CONFORMS(another_handle_sees_a_put_at_once)
{
    struct storage *other = objects_open(objects_on_other_client(address));
    expect_error(storage_stat(other, "a/b/c", NULL, NULL), CKPT_ENOTFOUND, "a/b/c");
    expect_ok(objects_put(io, "a/b/c", "hello", 0));
    cr_assert_str_eq(objects_text(other, "a/b/c"), "hello");
    cr_assert_str_eq(objects_keys(other, "", ""), "a/b/c");
    expect_ok(storage_sync(other, "a/b/c", NULL));
    cr_assert_str_eq(storage_traits(other)->address,
                     objects_on_other_client(storage_traits(io)->address));
    storage_close(other);
}

/* Each look comes just after one that a cache could answer it from. */
CONFORMS(another_handle_remembers_neither_an_absence_nor_an_object)
{
    struct storage *other = objects_open(objects_on_other_client(address));
    expect_ok(objects_put(io, "log/0", "x", 0));
    for (int round = 1; round < 10; round++) {
        const char *key = scratch_format("log/%d", round);
        expect_error(storage_stat(other, key, NULL, NULL), CKPT_ENOTFOUND, key);
        expect_ok(objects_put(io, key, "first", CKPT_PUT_IF_ABSENT));
        cr_assert_str_eq(objects_text(other, key), "first");
        expect_ok(objects_put(io, key, "the second", 0));
        cr_assert_str_eq(objects_text(other, key), "the second");
        expect_ok(objects_remove(io, key));
        expect_error(storage_stat(other, key, NULL, NULL), CKPT_ENOTFOUND, key);
        cr_assert_str_eq(objects_keys(other, "log/", "log/0"), "");
        expect_ok(objects_put(io, key, "third", CKPT_PUT_IF_ABSENT));
        cr_assert_str_eq(objects_keys(other, "log/", "log/0"), key);
        expect_ok(objects_remove(other, key));
        expect_absent(key);
    }
    storage_close(other);
}

CONFORMS(a_put_replaces_unless_it_is_conditional)
{
    expect_ok(objects_put(io, "k", "the first", CKPT_PUT_IF_ABSENT));
    expect_error(objects_put(io, "k", "second", CKPT_PUT_IF_ABSENT), CKPT_EEXISTS, "k");
    cr_assert_str_eq(objects_text(io, "k"), "the first");
    expect_ok(objects_put(io, "k", "third", 0));
    cr_assert_str_eq(objects_text(io, "k"), "third");
    expect_ok(objects_remove(io, "k"));
    expect_ok(objects_put(io, "k", "fourth", CKPT_PUT_IF_ABSENT | CKPT_PUT_ESSENTIAL));
    cr_assert_str_eq(objects_text(io, "k"), "fourth");
}

CONFORMS(parts_of_a_key_are_not_objects)
{
    expect_ok(objects_put(io, "dir/file", "x", 0));
    expect_absent("dir");
    expect_absent("dir/file/below");
    expect_keys("dir/file/", "", "");
    expect_ok(objects_remove(io, "dir"));
    expect_ok(objects_remove(io, "dir/file/below"));
    expect_keys("", "", "dir/file");
}

CONFORMS(an_object_may_be_empty)
{
    expect_ok(storage_put(io, "no parts", NULL, 0, 0, NULL));
    expect_ok(storage_put(io, "one part", &(ckpt_bytes){0}, 1, CKPT_PUT_IF_ABSENT, NULL));
    uint64_t size = 1;
    expect_ok(storage_stat(io, "no parts", &size, NULL));
    cr_assert_eq(size, 0);
    cr_assert_str_eq(objects_text(io, "one part"), "");
    expect_keys("", "", "no parts|one part");
}

/* Reads to `shift` bytes past an aligned address, and checks that the room is not overrun. */
static void expect_range(const char *key, ckpt_bytes whole, uint64_t offset, size_t size,
                         size_t shift)
{
    struct pages room = {0};
    expect_ok(pages_reserve(&room, shift + size + 1));
    room.data[shift + size] = 0x5a;
    size_t got, wanted = offset < whole.size ? min_u64(size, whole.size - offset) : 0;
    expect_ok(storage_get(io, key, offset, room.data + shift, size, &got, NULL));
    cr_assert_eq(got, wanted, "%zu bytes at %zu gave %zu", size, (size_t)offset, got);
    cr_assert(!got || memcmp(room.data + shift, (const char *)whole.data + offset, got) == 0);
    cr_assert_eq(room.data[shift + size], 0x5a);
    pages_free(&room);
}

CONFORMS(any_range_can_be_read_and_stops_at_the_end)
{
    struct pages noise = objects_noise(2 * MIB + 1234);
    ckpt_bytes whole = {noise.data, noise.size};
    expect_ok(storage_put(io, "pack", &whole, 1, 0, NULL));
    /* The large aligned reads come first, before the small ones fill any cache. */
    const size_t sizes[] = {4 * MIB, MIB, MIB + 1234, 4096, 1, 0};
    const uint64_t offsets[] = {0,          MIB,     2 * MIB,   7,         whole.size - 1,
                                whole.size, 3 * MIB, INT64_MAX, UINT64_MAX};
    for (size_t shift = 0; shift < 2; shift++)
        for (size_t i = 0; i < COUNT_OF(offsets); i++)
            for (size_t j = 0; j < COUNT_OF(sizes); j++)
                expect_range("pack", whole, offsets[i], sizes[j], shift);
    pages_free(&noise);
}

CONFORMS(objects_of_any_size_come_back)
{
    const size_t sizes[] = {1, 4095, 4096, 256 * KIB - 1, 256 * KIB, MIB + 1, 33 * MIB + 4097};
    struct pages noise = objects_noise(34 * MIB);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        ckpt_bytes whole = {noise.data, sizes[i]};
        expect_ok(storage_put(io, "pack", &whole, 1, 0, NULL));
        expect_range("pack", whole, 0, round_up(whole.size + 1, 4096), 0);
    }
    pages_free(&noise);
}

CONFORMS(parts_are_joined_in_order)
{
    const size_t sizes[] = {MIB, 0, 4096, MIB + 5, 4091, MIB, 1, MIB};
    struct pages noise = objects_noise(5 * MIB);
    ckpt_bytes parts[COUNT_OF(sizes)], whole = {noise.data, 0};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        parts[i] = (ckpt_bytes){noise.data + whole.size, sizes[i]};
        whole.size += sizes[i];
    }
    expect_ok(storage_put(io, "joined", parts, COUNT_OF(parts), 0, NULL));
    expect_range("joined", whole, 0, 5 * MIB, 0);
    pages_free(&noise);
}

/* '-' and '.' sort below '/', and '0' above it: walking folder by folder gets that wrong. */
static const char *const tree[] = {"b",     "a/z", "a0",       "a-b",  "a/b/d", "a.c/x",
                                   "a/b/c", "Q",   "\xc3\xa9", "a/b.", NULL};

CONFORMS(a_listing_is_in_byte_order)
{
    objects_make(io, tree);
    expect_keys("", "", "Q|a-b|a.c/x|a/b.|a/b/c|a/b/d|a/z|a0|b|\xc3\xa9");
}

CONFORMS(a_listing_keeps_to_its_prefix_and_starts_after_a_key)
{
    objects_make(io, tree);
    expect_keys("a", "", "a-b|a.c/x|a/b.|a/b/c|a/b/d|a/z|a0");
    expect_keys("a/", "", "a/b.|a/b/c|a/b/d|a/z");
    expect_keys("a/b", "", "a/b.|a/b/c|a/b/d");
    expect_keys("a/b/c", "", "a/b/c");
    expect_keys("a/.", "", "");
    expect_keys("c/", "", "");
    expect_keys("", "a/b/c", "a/b/d|a/z|a0|b|\xc3\xa9");
    /* SeaweedFS passes over a folder that is named as the start. The library starts at objects. */
    if (!is_on_seaweedfs())
        expect_keys("a/", "a/b", "a/b.|a/b/c|a/b/d|a/z");
    expect_keys("a/", "a/b/", "a/b/c|a/b/d|a/z");
    expect_keys("a/", "a/b/cc", "a/b/d|a/z");
    expect_keys("a/b/", "Q", "a/b/c|a/b/d");
    expect_keys("a/", "a/z", "");
    expect_keys("a/", "b", "");
}

/* SeaweedFS and SMB take one for a separator. No key of a store has one. */
static bool keeps_backslashes(void)
{
    return !is_on_seaweedfs() && !is_on_smb();
}

CONFORMS(keys_are_taken_literally)
{
    const char *const keys[] = {" a b ",
                                "%2F",
                                "%41",
                                "&<q>?#=",
                                "+",
                                "...",
                                ".dot",
                                "A",
                                keeps_backslashes() ? "back\\sl'a\"sh" : "qu'o\"tes",
                                "\xe6\xa8\xa1/\xf0\x9f\x92\xbe",
                                NULL};
    objects_make(io, keys);
    struct buffer all = {0};
    for (size_t i = 0; keys[i]; i++) {
        cr_assert_str_eq(objects_text(io, keys[i]), keys[i]);
        expect_keys(keys[i], "", keys[i]);
        buffer_printf(&all, "%s%s", i ? "|" : "", keys[i]);
    }
    expect_keys("", "", buffer_text(&all));
    expect_ok(storage_remove(io, keys, COUNT_OF(keys) - 1, NULL));
    expect_keys("", "", "");
    buffer_free(&all);
}

/* No two keys of a store differ only in case, so it may lie on SMB, where those are one file. */
CONFORMS(case_matters_in_keys_except_on_smb)
{
    objects_make(io, (const char *[]){"k", "K", NULL});
    cr_assert_str_eq(objects_text(io, "k"), is_on_smb() ? "K" : "k");
}

static int remove_the_next(void *arg, const char *key, uint64_t size)
{
    buffer_printf(arg, "%s ", key);
    cr_assert_eq(size, strlen(key));
    const char *const keys[] = {key, "a/2", "b/c/1"};
    return storage_remove(io, keys, COUNT_OF(keys), NULL);
}

CONFORMS(objects_may_be_removed_during_a_listing)
{
    objects_make(io, (const char *[]){"a/1", "a/2", "b/c/1", "long/1", NULL});
    struct buffer seen = {0};
    expect_ok(storage_list(io, "", "", remove_the_next, &seen, NULL));
    cr_assert(strstr(buffer_text(&seen), "a/1 ") && strstr(buffer_text(&seen), "long/1 "));
    expect_keys("", "", "");
    buffer_free(&seen);
}

static int refuse(void *arg, const char *key, uint64_t size)
{
    (void)size;
    ++*(int *)arg;
    return fail(CKPT_ETEMPORARY, "enough at %s", key);
}

CONFORMS(the_caller_can_end_a_listing)
{
    objects_make(io, tree);
    int calls = 0;
    expect_error(storage_list(io, "", "", refuse, &calls, NULL), CKPT_ETEMPORARY, "enough at Q");
    cr_assert_eq(calls, 1);
}

static int cancel_now(void *arg, const char *key, uint64_t size)
{
    (void)key;
    (void)size;
    atomic_store((cancel_flag *)arg, true);
    return CKPT_OK;
}

CONFORMS(a_canceled_call_stops_and_changes_nothing)
{
    objects_make(io, tree);
    cancel_flag cancel = false;
    expect_error(storage_list(io, "", "", cancel_now, &cancel, &cancel), CKPT_ECANCELED, "cancel");
    expect_error(storage_put(io, "new", NULL, 0, 0, &cancel), CKPT_ECANCELED, "cancel");
    expect_error(storage_remove(io, tree, 1, &cancel), CKPT_ECANCELED, "cancel");
    expect_absent("new");
    cr_assert_str_eq(objects_text(io, tree[0]), tree[0]);
}

static int use_up_the_time(void *call, const char *key, uint64_t size)
{
    (void)key;
    (void)size;
    ((ckpt_call *)call)->started_ms -= ((ckpt_call *)call)->timeout_ms;
    return CKPT_OK;
}

/* Of the backend itself, since storage_list would go on after the key that it got. */
CONFORMS(a_call_ends_at_its_deadline)
{
    objects_make(io, tree);
    struct backend bare;
    void *self;
    ckpt_backend_traits traits = {.struct_size = sizeof traits};
    ckpt_call call = {.started_ms = clock_steady_ms(), .timeout_ms = 60000};
    expect_ok(registry_resolve(&bare, address));
    expect_ok(bare.ops.open(&self, &traits, address, bare.arg, &call));
    expect_error(bare.ops.list(self, "", "", use_up_the_time, &call, &call), CKPT_ETIMEDOUT,
                 "60 s");
    bare.ops.close(self);
}

enum {
    RACERS = 6,
    PRIZES = 20
};

/* Tries for every key. Whoever is told that it won must be the one whose name is there. */
static int race(struct storage *handle, size_t racer)
{
    struct buffer there = {0};
    int rc = CKPT_OK;
    for (int prize = 0; prize < PRIZES && rc == CKPT_OK; prize++) {
        char key[32], name[32];
        snprintf(key, sizeof key, "log/%d/%d", prize / 4, prize);
        snprintf(name, sizeof name, "racer %zu", racer);
        int put = objects_put(handle, key, name, CKPT_PUT_IF_ABSENT);
        rc = put == CKPT_OK || put == CKPT_EEXISTS
                 ? storage_get_all(handle, key, 0, KIB, &there, NULL)
                 : put;
        bool whole = there.size == strlen(name), ours = strcmp(buffer_text(&there), name) == 0;
        if (rc == CKPT_OK && (!whole || ours != (put == CKPT_OK)))
            rc = fail(CKPT_ECONFLICT, "%s: %s was told %s, and found '%s'", key, name,
                      ckpt_status_name(put), buffer_text(&there));
    }
    buffer_free(&there);
    return rc;
}

static int race_as_thread(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    pthread_barrier_wait(arg);
    return race(io, index);
}

CONFORMS(one_of_many_racing_threads_makes_an_object)
{
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, RACERS);
    expect_ok(parallel_for(RACERS, RACERS, race_as_thread, &start));
    expect_keys("log/4/", "", "log/4/16|log/4/17|log/4/18|log/4/19");
}

static void race_as_process(const int start[2], size_t racer)
{
    struct storage *own;
    char nothing;
    close(start[1]);
    int rc = storage_open(&own, racer % 2 ? objects_on_other_client(address) : address, 60000);
    if (rc == CKPT_OK)
        rc = read(start[0], &nothing, 1) == 0 ? race(own, racer) : CKPT_EIO;
    if (rc != CKPT_OK)
        fprintf(stderr, "%s\n", ckpt_error_message());
    _exit(rc);
}

CONFORMS(one_of_many_racing_processes_makes_an_object)
{
    int start[2];
    pid_t racers[RACERS];
    cr_assert_eq(pipe(start), 0);
    for (size_t i = 0; i < RACERS; i++)
        if ((racers[i] = fork()) == 0)
            race_as_process(start, i);
    close(start[1]);
    for (size_t i = 0; i < RACERS; i++) {
        int status;
        cr_assert_eq(waitpid(racers[i], &status, 0), racers[i]);
        cr_assert_eq(status, 0);
    }
    expect_keys("log/4/", "", "log/4/16|log/4/17|log/4/18|log/4/19");
}

static int replace_and_read(void *arg, unsigned worker, size_t index)
{
    (void)arg;
    (void)worker;
    uint8_t bytes[64 * KIB];
    size_t got;
    memset(bytes, (int)index, sizeof bytes);
    TRY(storage_put(io, "a/beat", &(ckpt_bytes){bytes, (index + 1) * KIB}, 1, 0, NULL));
    TRY(storage_get(io, "a/beat", 0, bytes, sizeof bytes, &got, NULL));
    bool whole = got == (bytes[0] + 1U) * KIB && memcmp(bytes, bytes + 1, got - 1) == 0;
    return whole ? CKPT_OK : fail(CKPT_ECORRUPT, "read a torn object");
}

CONFORMS(a_reader_never_sees_half_of_a_replacement)
{
    expect_ok(parallel_for(60, 4, replace_and_read, NULL));
    expect_keys("", "", "a/beat");
}

static int put_list_and_remove(void *arg, unsigned worker, size_t index)
{
    (void)arg;
    (void)worker;
    const char *key = scratch_format("saves/deep/er/%zu.", index);
    TRY(objects_put(io, key, "x", CKPT_PUT_IF_ABSENT));
    if (!strstr(objects_keys(io, "saves/", ""), key))
        return fail(CKPT_ENOTFOUND, "%s was not listed", key);
    return objects_remove(io, key);
}

CONFORMS(puts_and_listings_survive_removals_beside_them)
{
    expect_ok(parallel_for(200, 3, put_list_and_remove, NULL));
    expect_keys("", "", "");
}
