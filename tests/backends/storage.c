/* What the wrapper adds to every backend: checks on keys, retries and deadlines. */
#include "backends/key.h"
#include "base/pool.h"
#include "tests/backends/memory.h"
#include "tests/backends/objects.h"
#include "tests/support/faults.h"

static struct storage *io;

static void open_store(void)
{
    io = objects_open(faults_address(scratch_path_in("/dev/shm", "store")));
}

static void close_store(void)
{
    storage_close(io);
}

static void reopen(const char *address, int64_t timeout_ms)
{
    close_store();
    expect_ok(storage_open(&io, address, timeout_ms));
}

static void reopen_with_timeout(int64_t timeout_ms)
{
    reopen(faults_address(scratch_path_in("/dev/shm", "store")), timeout_ms);
}

TestSuite(storage, .init = open_store, .fini = close_store);

Test(storage, a_bad_key_never_reaches_the_backend)
{
    const char *const keys[] = {"", "/a", "a/", "a//b", ".", "..", "a/./b", "../a", "a/..", "\xff"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        size_t got;
        expect_error(objects_put(io, keys[i], "x", 0), CKPT_EINVAL, "not a valid key");
        expect_error(storage_get(io, keys[i], 0, NULL, 0, &got, NULL), CKPT_EINVAL, "valid key");
        expect_error(storage_stat(io, keys[i], NULL, NULL), CKPT_EINVAL, "valid key");
        expect_error(storage_sync(io, keys[i], NULL), CKPT_EINVAL, "valid key");
        expect_error(storage_remove(io, (const char *[]){"good", keys[i]}, 2, NULL), CKPT_EINVAL,
                     "valid key");
    }
    expect_error(storage_list(io, "../", "", NULL, NULL, NULL), CKPT_EINVAL, "valid key");
    expect_error(storage_clear_debris(io, "/", 0, NULL), CKPT_EINVAL, "valid key");
    cr_assert_eq(faults_count(FAULT_ANY, NULL), 0);
}

Test(storage, a_key_may_be_1024_bytes_long)
{
    const char *key = scratch_format("%0255d/%0255d/%0255d/%0254d/k", 1, 2, 3, 4);
    cr_assert_eq(strlen(key), KEY_LONGEST);
    expect_ok(objects_put(io, key, "x", 0));
    cr_assert_str_eq(objects_keys(io, "", ""), key);
    cr_assert_str_eq(objects_keys(io, key, ""), key);
    cr_assert_str_eq(objects_keys(io, "", scratch_format("%sk", key)), "");
    expect_error(objects_put(io, scratch_format("%sk", key), "x", 0), CKPT_ELIMIT, "1024 bytes");
}

Test(storage, every_operation_outlasts_a_passing_error)
{
    for (unsigned op = 1; op < FAULT_ANY; op <<= 1)
        faults_add((struct fault){.ops = op, .times = 2, .status = CKPT_ETEMPORARY});
    uint64_t size;
    expect_ok(objects_put(io, "k", "text", CKPT_PUT_IF_ABSENT));
    cr_assert_str_eq(objects_text(io, "k"), "text");
    expect_ok(storage_stat(io, "k", &size, NULL));
    cr_assert_str_eq(objects_keys(io, "", ""), "k");
    expect_ok(storage_sync(io, "k", NULL));
    expect_ok(objects_remove(io, "k"));
    expect_ok(storage_free_space(io, &size, NULL));
    expect_ok(storage_clear_debris(io, "", 0, NULL));
    for (unsigned op = 1; op < FAULT_ANY; op <<= 1)
        cr_assert_eq(faults_count(op, NULL), 3, "operation %u", op);
}

Test(storage, an_error_that_persists_is_reported_with_its_cause)
{
    faults_add((struct fault){.status = CKPT_ETEMPORARY});
    expect_error(objects_put(io, "k", "x", CKPT_PUT_IF_ABSENT), CKPT_EIO,
                 "k: injected fault (temporary error) (gave up after 8 attempts");
    cr_assert_eq(faults_count(FAULT_PUT, "k"), 8);
}

Test(storage, a_lasting_error_is_not_retried)
{
    const int statuses[] = {CKPT_EIO, CKPT_EACCESS, CKPT_ENOSPACE, CKPT_ETIMEDOUT, CKPT_ENOMEM};
    for (size_t i = 0; i < COUNT_OF(statuses); i++) {
        faults_reset();
        faults_add((struct fault){.status = statuses[i]});
        expect_error(objects_put(io, "k", "x", 0), statuses[i], "injected");
        cr_assert_eq(faults_count(FAULT_PUT, NULL), 1);
    }
}

Test(storage, retrying_stops_at_the_deadline)
{
    reopen_with_timeout(100);
    faults_add((struct fault){.status = CKPT_ETEMPORARY});
    expect_error(objects_put(io, "k", "x", 0), CKPT_ETIMEDOUT, "injected");
    cr_assert_lt(faults_count(FAULT_PUT, NULL), 8);
}

static int cancel_and_fail(void *arg, const struct fault_event *event)
{
    (void)event;
    atomic_store((cancel_flag *)arg, true);
    return CKPT_ETEMPORARY;
}

Test(storage, retrying_stops_on_cancel)
{
    cancel_flag cancel = false;
    faults_set_hook(cancel_and_fail, &cancel);
    expect_error(storage_stat(io, "k", NULL, &cancel), CKPT_ECANCELED, "canceled");
    cr_assert_eq(faults_count(FAULT_STAT, NULL), 1);
}

Test(storage, a_hung_call_ends_at_the_deadline)
{
    reopen_with_timeout(50);
    faults_add((struct fault){.hang = true});
    expect_error(objects_put(io, "k", "x", 0), CKPT_ETIMEDOUT, "did not answer within 0.05 s");
}

Test(storage, an_attempt_that_the_deadline_cuts_short_does_not_hide_the_cause)
{
    reopen_with_timeout(500);
    faults_add((struct fault){.times = 1, .status = CKPT_ETEMPORARY});
    faults_add((struct fault){.hang = true});
    expect_error(objects_put(io, "k", "x", 0), CKPT_ETIMEDOUT, "injected");
}

static int put_or_release(void *arg, unsigned worker, size_t index)
{
    (void)arg;
    (void)worker;
    if (index == 0)
        return objects_put(io, "slow", "late", 0);
    faults_await_hung(1);
    int rc = objects_put(io, "quick", "x", 0);
    faults_release();
    return rc;
}

Test(storage, a_hung_call_holds_up_no_other)
{
    faults_add((struct fault){.ops = FAULT_PUT, .key = "slow", .hang = true});
    expect_ok(parallel_for(2, 2, put_or_release, NULL));
    cr_assert_str_eq(objects_keys(io, "", ""), "quick|slow");
}

Test(storage, a_lost_reply_leaves_the_caller_to_find_its_own_object)
{
    faults_add(
        (struct fault){.ops = FAULT_PUT, .times = 1, .after = true, .status = CKPT_EUNKNOWN});
    expect_error(objects_put(io, "k", "mine", CKPT_PUT_IF_ABSENT), CKPT_EEXISTS, "exists");
    cr_assert_str_eq(objects_text(io, "k"), "mine");
}

Test(storage, one_doubtful_attempt_makes_any_later_failure_doubtful)
{
    reopen_with_timeout(200);
    const int later[] = {CKPT_ETEMPORARY, CKPT_EUNKNOWN, CKPT_EACCESS, CKPT_ECANCELED};
    for (size_t i = 0; i < COUNT_OF(later); i++) {
        faults_reset();
        faults_add((struct fault){.times = 1, .status = CKPT_EUNKNOWN});
        faults_add((struct fault){.status = later[i]});
        expect_error(objects_put(io, "k", "x", CKPT_PUT_IF_ABSENT), CKPT_EUNKNOWN,
                     "k may or may not have been written");
    }
}

Test(storage, a_whole_object_takes_one_request_when_the_hint_is_enough)
{
    struct buffer out = {0};
    expect_ok(objects_put(io, "k", "12345678", 0));
    expect_ok(storage_get_all(io, "k", 8, 8, &out, NULL));
    cr_assert_eq(faults_count(FAULT_GET | FAULT_STAT, NULL), 1);
    cr_assert_eq(faults_bytes(FAULT_GET, NULL), 8);
    expect_ok(storage_get_all(io, "k", 3, UINT64_MAX, &out, NULL));
    cr_assert_str_eq(buffer_text(&out), "12345678");
    expect_error(storage_get_all(io, "k", 0, 7, &out, NULL), CKPT_ELIMIT, "limit of 7 bytes");
    expect_error(storage_get_all(io, "gone", 0, 7, &out, NULL), CKPT_ENOTFOUND, "gone");
    cr_assert_eq(out.size, 0);
    buffer_free(&out);
}

Test(storage, a_wrong_hint_does_not_size_the_buffer)
{
    struct buffer out = {0};
    expect_ok(objects_put(io, "k", "short", 0));
    expect_ok(storage_get_all(io, "k", 4096 * MIB, 4096 * MIB, &out, NULL));
    cr_assert_str_eq(buffer_text(&out), "short");
    cr_assert_lt(out.capacity, KIB);
    buffer_free(&out);
}

static int grow_after_stat(void *arg, const struct fault_event *event)
{
    bool now = event->op == FAULT_STAT && event->after;
    return now ? objects_put(arg, "k", "a longer text", 0) : CKPT_OK;
}

Test(storage, a_whole_object_is_not_cut_short_by_being_replaced)
{
    struct buffer out = {0};
    expect_ok(objects_put(io, "k", "short", 0));
    faults_set_hook(grow_after_stat, io);
    expect_ok(storage_get_all(io, "k", 1, KIB, &out, NULL));
    cr_assert_str_eq(buffer_text(&out), "a longer text");
    buffer_free(&out);
}

Test(storage, a_large_removal_reaches_every_key)
{
    const char *keys[2001];
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        keys[i] = scratch_format("k/%zu", i);
    objects_make(io, (const char *[]){"k/0", "k/999", "k/1000", "k/2000", "k/2001", NULL});
    expect_ok(storage_remove(io, keys, COUNT_OF(keys), NULL));
    cr_assert_str_eq(objects_keys(io, "", ""), "k/2001");
    cr_assert_eq(faults_count(FAULT_REMOVE, NULL), COUNT_OF(keys));
}

static ckpt_backend_traits claimed;

static int open_as_claimed(void **self, ckpt_backend_traits *traits, const char *address, void *arg,
                           const ckpt_call *call)
{
    (void)address;
    (void)call;
    *self = arg;
    *traits = claimed;
    return CKPT_OK;
}

static const char *claiming(ckpt_backend_ops ops, ckpt_backend_traits traits)
{
    claimed = traits;
    ops.open = open_as_claimed;
    ckpt_backend_unregister("claims");
    expect_ok(ckpt_backend_register("claims", &ops, memory_new_store()));
    return "claims://x";
}

Test(storage, what_a_backend_leaves_out_has_a_default)
{
    reopen(claiming(memory_ops, (ckpt_backend_traits){0}), 60000);
    const ckpt_backend_traits *traits = storage_traits(io);
    cr_assert_str_eq(traits->address, "claims://x");
    cr_assert(traits->alignment == 1 && traits->concurrency == 4 && traits->read_bytes == 4 * MIB);
    uint64_t space;
    expect_ok(storage_free_space(io, &space, NULL));
    cr_assert_eq(space, UINT64_MAX);
}

Test(storage, a_read_only_backend_refuses_writes)
{
    ckpt_backend_ops ops = memory_ops;
    ops.put = NULL;
    ops.remove = NULL;
    reopen(claiming(ops, (ckpt_backend_traits){0}), 60000);
    expect_error(objects_put(io, "k", "x", 0), CKPT_EACCESS,
                 "claims://x: its backend is read-only");
    expect_error(objects_remove(io, "k"), CKPT_EACCESS, "read-only");
    expect_error(storage_clear_debris(io, "", 0, NULL), CKPT_EACCESS, "read-only");
}

Test(storage, impossible_traits_are_refused)
{
    struct storage *refused;
    ckpt_backend_ops ops = memory_ops;
    ops.put = NULL;
    const char *address = claiming(ops, (ckpt_backend_traits){.caps = CKPT_CAP_WRITE});
    expect_error(storage_open(&refused, address, 1000), CKPT_EINVAL, "lacks put or remove");
    address = claiming(ops, (ckpt_backend_traits){.alignment = 8192});
    expect_error(storage_open(&refused, address, 1000), CKPT_EINVAL, "alignment");
    cr_assert_null(refused);
}

static int tries;

static int stat_at_the_ninth_try(void *self, const char *key, uint64_t *size, const ckpt_call *call)
{
    (void)self;
    (void)call;
    *size = 7;
    return ++tries < 9 ? fail(CKPT_ETEMPORARY, "%s: busy", key) : CKPT_OK;
}

Test(storage, a_backend_can_ask_for_more_or_less_patience)
{
    ckpt_backend_ops ops = memory_ops;
    ops.stat = stat_at_the_ninth_try;
    reopen(claiming(ops, (ckpt_backend_traits){.retry_ms = 60000}), 60000);
    expect_ok(storage_stat(io, "k", NULL, NULL));
    tries = 0;
    reopen(claiming(ops, (ckpt_backend_traits){.retry_ms = 5}), 60000);
    expect_error(storage_stat(io, "k", NULL, NULL), CKPT_EIO, "k: busy");
    cr_assert_leq(tries, 2);
}

/* Gives one key, and a name that is no key, then breaks off. */
static int list_in_fits(void *self, const char *prefix, const char *after, ckpt_list_fn found,
                        void *arg, const ckpt_call *call)
{
    (void)self;
    (void)prefix;
    (void)call;
    char key[2] = {(char)(*after ? *after + 1 : 'a')};
    TRY(found(arg, key, 0));
    TRY(found(arg, "marker/", 0));
    return *key == 'c' ? CKPT_OK : fail(CKPT_ETEMPORARY, "connection reset");
}

Test(storage, a_broken_listing_goes_on_where_it_stopped)
{
    ckpt_backend_ops ops = memory_ops;
    ops.list = list_in_fits;
    reopen(claiming(ops, (ckpt_backend_traits){0}), 60000);
    cr_assert_str_eq(objects_keys(io, "", ""), "a|b|c");
}

static int stumble; /* the status with which list_slowly ends */
static unsigned stumbles_per_key;

/* Gives the keys "a" to "c", one in every few calls, and then finishes only under the prefix "". */
static int list_slowly(void *self, const char *prefix, const char *after, ckpt_list_fn found,
                       void *arg, const ckpt_call *call)
{
    (void)self;
    (void)call;
    static unsigned calls;
    if (*after == 'c' && !*prefix)
        return CKPT_OK;
    if (*after != 'c' && ++calls % stumbles_per_key == 0)
        TRY(found(arg, *after == 'b' ? "c" : *after ? "b" : "a", 0));
    return ckpt_error_set(stumble, "no more for now");
}

static void list_despite(int status, unsigned times)
{
    ckpt_backend_ops ops = memory_ops;
    ops.list = list_slowly;
    stumble = status;
    stumbles_per_key = times;
    reopen(claiming(ops, (ckpt_backend_traits){0}), 60000);
    cr_assert_str_eq(objects_keys(io, "", ""), "a|b|c");
}

static int count_key(void *count, const char *key, uint64_t size)
{
    (void)key;
    (void)size;
    ++*(unsigned *)count;
    return CKPT_OK;
}

Test(storage, a_listing_outlasts_its_deadline_for_as_long_as_keys_arrive)
{
    list_despite(CKPT_ETIMEDOUT, 1);
    unsigned count = 0;
    expect_error(storage_list(io, "endless", "", count_key, &count, NULL), CKPT_ETIMEDOUT,
                 "no more for now");
    cr_assert_eq(count, 3);
}

Test(storage, a_listing_that_makes_progress_gets_more_than_eight_attempts)
{
    list_despite(CKPT_ETEMPORARY, 3);
}
