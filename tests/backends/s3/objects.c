/* What the conformance suite does not reach, on a real MinIO: uploads in parts, and long lists. */
#include "tests/backends/objects.h"
#include "tests/support/minio.h"

#include <sys/wait.h>
#include <unistd.h>

static void expect_contents(struct storage *storage, const char *key, const void *bytes,
                            size_t size)
{
    struct buffer there = {0};
    expect_ok(storage_get_all(storage, key, size, size, &there, NULL));
    cr_assert(there.size == size && memcmp(there.data, bytes, size) == 0);
    buffer_free(&there);
}

static struct storage_upload *upload_text(struct storage *storage, const char *key,
                                          const char *text)
{
    struct storage_upload *upload;
    expect_ok(storage_upload_begin(&upload, storage, key, NULL));
    expect_ok(storage_upload_part(upload, 0, &(ckpt_bytes){text, strlen(text)}, 1, NULL));
    return upload;
}

Test(s3_objects, parts_come_in_any_order_and_show_only_when_finished)
{
    struct storage *io = objects_open(minio_address());
    struct pages noise = objects_noise(5 * MIB + 3);
    struct storage_upload *upload = upload_text(io, "a +%é", "replaced below");
    expect_error(storage_upload_finish(upload, 2, 0, NULL), CKPT_EINVAL, "part 1");
    expect_ok(storage_upload_part(upload, 1, &(ckpt_bytes){noise.data + 5 * MIB, 3}, 1, NULL));
    expect_ok(storage_upload_part(upload, 0, &(ckpt_bytes){noise.data, 5 * MIB}, 1, NULL));
    expect_error(storage_upload_part(upload, 10000, NULL, 0, NULL), CKPT_ELIMIT, "10000 parts");
    cr_assert_str_eq(objects_keys(io, "", ""), "");
    expect_ok(storage_upload_finish(upload, 2, 0, NULL));
    storage_upload_close(upload);
    expect_contents(io, "a +%é", noise.data, 5 * MIB + 3);
    pages_free(&noise);
    storage_close(io);
}

Test(s3_objects, an_upload_knows_its_own_object_from_a_rival_one)
{
    struct storage *io = objects_open(minio_address());
    struct storage_upload *first = upload_text(io, "k", "first"),
                          *second = upload_text(io, "k", "second");
    expect_ok(storage_upload_finish(first, 1, CKPT_PUT_IF_ABSENT, NULL));
    expect_ok(
        storage_upload_finish(first, 1, CKPT_PUT_IF_ABSENT, NULL)); /* as after a lost reply */
    expect_error(storage_upload_finish(second, 1, CKPT_PUT_IF_ABSENT, NULL), CKPT_EEXISTS, "/k");
    storage_upload_close(first);
    storage_upload_close(second);
    cr_assert_not_null(strstr(ckpt_error_message(), "already exists"));
    cr_assert_str_eq(objects_text(io, "k"), "first");
    storage_close(io);
}

/* MinIO lists uploads only by their whole key. */
Test(s3_objects, only_old_unfinished_uploads_are_leftovers)
{
    struct storage *io = objects_open(minio_address());
    expect_ok(objects_put(io, "out/model", "kept", 0));
    struct storage_upload *upload = upload_text(io, "out/model", "never finished");
    expect_ok(storage_clear_debris(io, "out/model", 3600000, NULL));
    expect_ok(storage_upload_part(upload, 1, &(ckpt_bytes){"x", 1}, 1, NULL));
    expect_ok(storage_clear_debris(io, "out/model", 0, NULL));
    expect_error(storage_upload_finish(upload, 1, 0, NULL), CKPT_EIO, "NoSuchUpload");
    storage_upload_close(upload);
    cr_assert_str_eq(objects_text(io, "out/model"), "kept");
    storage_close(io);
}

Test(s3_objects, a_large_put_is_cut_into_parts_across_its_own)
{
    struct storage *io = objects_open(minio_address());
    size_t size = 64 * MIB + 7;
    struct pages noise = objects_noise(size);
    ckpt_bytes parts[] = {{noise.data, 3},
                          {0},
                          {noise.data + 3, 40 * MIB - 3},
                          {noise.data + 40 * MIB, size - 40 * MIB}};
    expect_ok(storage_put(io, "large", parts, COUNT_OF(parts), 0, NULL));
    expect_contents(io, "large", noise.data, size);
    pages_free(&noise);
    storage_close(io);
}

Test(s3_objects, keys_that_xml_cannot_carry_are_listed_and_removed)
{
    struct storage *io = objects_open(minio_address());
    const char *const keys[] = {"a\x01", "b\r\n", "c]]>", NULL};
    objects_make(io, keys);
    cr_assert_str_eq(objects_keys(io, "", ""), "a\x01|b\r\n|c]]>");
    expect_ok(storage_remove(io, keys, 3, NULL));
    cr_assert_str_eq(objects_keys(io, "", ""), "");
    storage_close(io);
}

Test(s3_objects, a_store_does_not_see_its_neighbours)
{
    const char *address = minio_address();
    struct storage *io = objects_open(scratch_format("%s//", address));
    struct storage *neighbour = objects_open(scratch_format("%s2", address));
    expect_ok(objects_put(neighbour, "k", "theirs", 0));
    cr_assert_str_eq(storage_traits(io)->address, address);
    cr_assert_str_eq(objects_keys(io, "", ""), "");
    storage_close(neighbour);
    storage_close(io);
}

Test(s3_objects, a_child_process_leaves_the_connections_to_its_parent)
{
    struct storage *io = objects_open(minio_address());
    expect_ok(objects_put(io, "k", "parent's", 0));
    pid_t child = fork();
    if (child == 0) {
        int rc = objects_put(io, "k", "child's", 0);
        storage_close(io);
        _exit(rc);
    }
    int status;
    cr_assert_eq(waitpid(child, &status, 0), child);
    cr_assert_eq(WEXITSTATUS(status), CKPT_EFORKED);
    cr_assert_str_eq(objects_text(io, "k"), "parent's");
    storage_close(io);
}
