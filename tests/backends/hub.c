/* The reading half of the backend contract on hf://, served offline from a cache, and addresses.
 * The shared conformance suite cannot run here, since it writes through the handle that it reads.
 */
#include "backends/hub/internal.h"
#include "tests/backends/objects.h"

#include <stdlib.h>

#define COMMIT "0123456789abcdef0123456789abcdef01234567"
#define FOLDER "cache/datasets--org--repo/"

static struct storage *io;

static void put_file(const char *name, const char *text)
{
    const char *path = scratch_path(name);
    expect_ok(hub_cache_make_parents(path));
    scratch_write(path, text, strlen(text));
}

static void open_snapshot(void)
{
    const char *const paths[] = {"top/a/b", "top/a-b", "top/a0", "top/é +%20", "top2/x", "topmost"};
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        put_file(scratch_format(FOLDER "snapshots/" COMMIT "/%s", paths[i]), paths[i]);
    put_file(FOLDER "snapshots/" COMMIT "/top/empty", "");
    put_file(FOLDER "refs/main", COMMIT);
    setenv("HF_HUB_CACHE", scratch_path("cache"), 1);
    setenv("HF_HUB_OFFLINE", "1", 1);
    io = objects_open("HF://datasets/org/repo@main/top/");
}

static void close_snapshot(void)
{
    storage_close(io);
}

TestSuite(hub, .init = open_snapshot, .fini = close_snapshot);

Test(hub, a_listing_is_in_byte_order_and_keeps_to_its_prefix)
{
    cr_assert_str_eq(objects_keys(io, "", ""), "a-b|a/b|a0|empty|é +%20");
    cr_assert_str_eq(objects_keys(io, "a", "a-b"), "a/b|a0");
    cr_assert_str_eq(objects_keys(io, "a/", ""), "a/b");
    cr_assert_str_eq(objects_keys(io, "b", ""), "");
}

Test(hub, any_range_can_be_read_and_stops_at_the_end)
{
    for (size_t offset = 0; offset < 10; offset++) {
        for (size_t size = 0; size < 10; size++) {
            char bytes[10];
            size_t got;
            expect_ok(storage_get(io, "a/b", offset, bytes, size, &got, NULL));
            cr_assert_eq(got, offset < 7 ? min_u64(size, 7 - offset) : 0);
            cr_assert_eq(memcmp(bytes, &"top/a/b   "[offset], got), 0);
        }
    }
    cr_assert_str_eq(objects_text(io, "empty"), "");
    cr_assert_str_eq(objects_text(io, "é +%20"), "top/é +%20");
}

Test(hub, parts_of_a_key_are_not_objects)
{
    expect_error(storage_stat(io, "a", NULL, NULL), CKPT_ENOTFOUND, "top/a");
    expect_error(storage_stat(io, "a0/b", NULL, NULL), CKPT_ENOTFOUND, "top/a0/b");
}

Test(hub, has_one_address_and_takes_no_writes)
{
    cr_assert_str_eq(storage_traits(io)->address, "hf://datasets/org/repo/top");
    expect_error(objects_put(io, "k", "text", 0), CKPT_EACCESS, "read-only");
    expect_error(objects_remove(io, "a0"), CKPT_EACCESS, "read-only");
}

Test(hub_address, splits_as_huggingface_hub_does)
{
    const char *const cases[][2] = {
        {"hf://o/r", "model|o/r|main|"},
        {"hf://models/o/r.1/a/b@c", "model|o/r.1|main|a/b@c"},
        {"hf://spaces/o/r@v1/a", "space|o/r|v1|a"},
        {"hf://o/r@refs/pr/12/a/b", "model|o/r|refs/pr/12|a/b"},
        {"hf://datasets/o/r@refs/convert/parquet", "dataset|o/r|refs/convert/parquet|"},
        {"hf://o/r@a%2Fb/c%2Fd", "model|o/r|a/b|c%2Fd"},
    };
    const char *const bad[] = {"hf://",         "hf://o",     "hf://o/",      "hf://datasets/o",
                               "hf://o/r@",     "hf://o/r?x", "hf://o--p/r",  "hf://o/r@%zz",
                               "hf://o/r/a//b", "hf://./r",   "hf://o/r@a%2F"};
    struct arena memory = {0};
    struct hub_address got;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        expect_ok(hub_address_parse(&got, &memory, cases[i][0]));
        cr_assert_str_eq(scratch_format("%s|%s|%s|%s", got.type, got.id, got.revision, got.path),
                         cases[i][1]);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        expect_error(hub_address_parse(&got, &memory, bad[i]), CKPT_EINVAL, bad[i]);
    expect_error(hub_address_parse(&got, &memory, "hf://buckets/o/b"), CKPT_EUNSUPPORTED,
                 "buckets");
    arena_free(&memory);
}
