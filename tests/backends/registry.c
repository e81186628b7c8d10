/* Choosing a backend by address, and registering new ones. */
#include "tests/backends/memory.h"
#include "tests/backends/objects.h"

#include <sys/wait.h>
#include <unistd.h>

static int try_open(const char *address)
{
    struct storage *storage;
    int rc = storage_open(&storage, address, 60000);
    storage_close(storage);
    return rc;
}

Test(registry, an_empty_address_is_refused)
{
    expect_error(try_open(""), CKPT_EINVAL, "address is empty");
    expect_error(try_open(NULL), CKPT_EINVAL, "address is empty");
}

Test(registry, an_unknown_scheme_is_told_the_known_ones)
{
    expect_ok(ckpt_backend_register("mine", &memory_ops, NULL));
    expect_error(try_open("tape://x"), CKPT_EUNSUPPORTED, "no backend serves tape://");
    expect_error(try_open("tape://x"), CKPT_EUNSUPPORTED, "a path, file://");
    expect_error(try_open("tape://x"), CKPT_EUNSUPPORTED, ", mine://");
}

Test(registry, a_url_that_lost_a_slash_is_not_taken_for_a_folder)
{
    expect_error(try_open("s3:/bucket/runs"), CKPT_EINVAL, "write s3://");
    expect_ok(try_open("./s3:/bucket/runs"));
    expect_ok(try_open("run-12:30"));
}

Test(registry, a_scheme_is_registered_once_in_any_case)
{
    expect_ok(ckpt_backend_register("my+fs", &memory_ops, NULL));
    expect_ok(try_open("MY+FS://x"));
    expect_error(ckpt_backend_register("My+Fs", &memory_ops, NULL), CKPT_EEXISTS, "already");
    expect_error(ckpt_backend_register("file", &memory_ops, NULL), CKPT_EEXISTS, "already");
    expect_error(ckpt_backend_unregister("file"), CKPT_ENOTFOUND, "not registered");
}

Test(registry, bad_registrations_are_refused)
{
    const char *const schemes[] = {NULL, "", "3d", "a://", "a b", scratch_format("a%031d", 0)};
    for (size_t i = 0; i < COUNT_OF(schemes); i++)
        expect_error(ckpt_backend_register(schemes[i], &memory_ops, NULL), CKPT_EINVAL, "scheme");
    expect_error(ckpt_backend_register("a", NULL, NULL), CKPT_EINVAL, "needs open");
    ckpt_backend_ops ops = memory_ops;
    ops.struct_size = 0;
    expect_error(ckpt_backend_register("a", &ops, NULL), CKPT_EINVAL, "struct_size");
}

Test(registry, an_open_store_outlives_its_registration)
{
    expect_ok(ckpt_backend_register("first", &memory_ops, memory_new_store()));
    expect_ok(ckpt_backend_register("second", &memory_ops, NULL));
    struct storage *io = objects_open("first://x");
    expect_ok(ckpt_backend_unregister("first"));
    expect_error(try_open("first://x"), CKPT_EUNSUPPORTED, "second://");
    expect_ok(objects_put(io, "k", "still here", 0));
    cr_assert_str_eq(objects_text(io, "k"), "still here");
    storage_close(io);
}

Test(registry, tables_of_older_and_newer_releases_are_read_by_their_size)
{
    struct {
        ckpt_backend_ops ops;
        const char *later;
    } table = {CKPT_STRUCT_INIT(ckpt_backend_ops), NULL};
    expect_ok(ckpt_backend_find(&table.ops, NULL, "file"));
    cr_assert_not_null(table.ops.sync);

    table.ops.struct_size = offsetof(ckpt_backend_ops, sync);
    expect_ok(ckpt_backend_register("old", &table.ops, &table));
    ckpt_backend_ops found = CKPT_STRUCT_INIT(ckpt_backend_ops);
    void *arg;
    expect_ok(ckpt_backend_find(&found, &arg, "old"));
    cr_assert(found.remove == table.ops.remove && !found.sync && arg == &table);

    table.ops.struct_size = sizeof table;
    expect_ok(ckpt_backend_register("new", &table.ops, NULL));
    table.later = "in use";
    expect_error(ckpt_backend_register("newer", &table.ops, NULL), CKPT_EUNSUPPORTED, "lacks");
    expect_error(ckpt_backend_find(&found, &arg, "newer"), CKPT_ENOTFOUND, "newer://");
}

static void *keep_the_registry_busy(void *stop)
{
    ckpt_backend_ops ops = CKPT_STRUCT_INIT(ckpt_backend_ops);
    while (!atomic_load((atomic_bool *)stop))
        ckpt_backend_find(&ops, NULL, "kept");
    return NULL;
}

Test(registry, a_child_can_use_it_whenever_it_was_forked)
{
    expect_ok(ckpt_backend_register("kept", &memory_ops, NULL));
    atomic_bool stop = false;
    pthread_t thread;
    expect_ok(thread_start(&thread, keep_the_registry_busy, &stop));
    int status = 0;
    for (int i = 0; i < 20 && status == 0; i++) {
        pid_t child = fork();
        if (child == 0) {
            ckpt_backend_ops ops = CKPT_STRUCT_INIT(ckpt_backend_ops);
            alarm(60); /* a deadlock ends as a failure */
            _exit(ckpt_backend_find(&ops, NULL, "kept"));
        }
        cr_assert_eq(waitpid(child, &status, 0), child);
    }
    atomic_store(&stop, true);
    pthread_join(thread, NULL);
    cr_assert_eq(status, 0);
}
