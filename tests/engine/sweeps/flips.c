/* A wrong bit at each offset of each kind of object, and each object cut short: whoever meets it
 * gets an error or the right data. */
#include "engine/store/store.h"
#include "tests/engine/sweeps/checker.h"
#include "tests/support/upkeep.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

TestSuite(flips, .init = sample_init);

/* Harm number `n` to a file of `size` bytes: first a bit in each byte, then each shorter length. */
static void harm(int fd, size_t size, size_t n)
{
    uint8_t byte = 0;
    if (n >= size) {
        cr_assert_eq(ftruncate(fd, (off_t)(n - size)), 0);
        return;
    }
    cr_assert_eq(pread(fd, &byte, 1, (off_t)n), 1);
    byte ^= (uint8_t)(1 << n % 8);
    cr_assert_eq(pwrite(fd, &byte, 1, (off_t)n), 1);
}

/* All lengths but the shortest fail one checksum in one way, so most are passed over. */
static size_t next_harm(size_t size, size_t n)
{
    return n + sweep_stride * (n < size + 8 || sweep_is_thorough ? 1 : 13);
}

static size_t size_of(int fd)
{
    struct stat info;
    cr_assert_eq(fstat(fd, &info), 0);
    return (size_t)info.st_size;
}

/* Calls `check` with each harm done to each file whose key contains `words`. */
static void harm_each(const char *words, int (*check)(void))
{
    struct fixture_files files = fixture_objects("store", words);
    cr_assert_gt(files.count, 0, "the store has no %s", words);
    for (const char **path = files.paths; path < files.paths + files.count; path++) {
        int fd = open(*path, O_RDWR | O_CLOEXEC);
        size_t size = size_of(fd);
        void *good = fixture_alloc(size);
        cr_assert_eq(pread(fd, good, size, 0), (ssize_t)size);
        for (size_t n = 0; n < 2 * size; n = next_harm(size, n)) {
            harm(fd, size, n);
            if (check() != CKPT_OK)
                cr_assert_fail("%s, harm %zu: %s", *path, n, ckpt_error_message());
            cr_assert_eq(pwrite(fd, good, size, 0), (ssize_t)size);
        }
        close(fd);
    }
    cr_log_info("%s: %zu bytes", words, (size_t)files.bytes);
}

static const char *folder;
static ckpt_store *reader;

static void start_store(int64_t last_step)
{
    folder = scratch_path("store");
    ckpt_store *store = fixture_store("store");
    ckpt_run *run = fixture_run(store, "run");
    for (int64_t step = 1; step <= last_step; step++)
        expect_ok(sample_save(run, step));
    expect_ok(ckpt_run_close(run));
    ckpt_store_close(store);
}

static int allow_damage(int status)
{
    return status == CKPT_ECORRUPT ? CKPT_OK : status;
}

/* ---- Manifests and packs ---- */

/* A load does not read a pack's index, and a zstd frame has bits that mean nothing. */
static int loads_or_reports_damage(void)
{
    return allow_damage(sample_load(reader, "run@1", 1));
}

static int reports_damage(void)
{
    int rc = sample_load(reader, "run@1", 1);
    return rc == CKPT_OK ? fail(SAMPLE_WRONG, "nothing noticed") : allow_damage(rc);
}

Test(flips, in_a_root_a_part_or_a_pack_never_load_as_wrong_bytes)
{
    start_store(1);
    expect_ok(sample_open(&reader, folder, CKPT_STORE_READ_ONLY));
    harm_each("/root", reports_damage);
    harm_each("/part-", reports_damage);
    harm_each("/pack-", loads_or_reports_damage);
    expect_ok(sample_load(reader, "run@1", 1));
    ckpt_store_close(reader);
}

/* ---- The marker, records and snapshots ---- */

static bool was_warned(ckpt_store *store)
{
    char text[ERROR_MESSAGE_SIZE];
    bool warned = false;
    while (ckpt_store_next_warning(store, text, sizeof text))
        warned = true;
    return warned;
}

/* A step may give an earlier save of itself, but not in silence. */
static int check_ref(ckpt_store *store, const char *address, const char *id, bool is_step)
{
    ckpt_list *list;
    was_warned(store);
    TRY(ckpt_store_resolve(&list, store, address, CKPT_LIST_METADATA));
    const ckpt_info *info = ckpt_list_get(list, 0);
    int rc = sample_check_info(info);
    if (strcmp(info->id, id) != 0 && !(is_step && was_warned(store)))
        rc = fail(SAMPLE_WRONG, "%s names another checkpoint", address);
    ckpt_list_free(list);
    return rc;
}

static int check_list(ckpt_store *store)
{
    ckpt_list *list;
    was_warned(store);
    TRY(ckpt_store_list(&list, store, NULL, 0));
    size_t count = ckpt_list_count(list);
    ckpt_list_free(list);
    return count == 2 || was_warned(store) ? CKPT_OK : fail(SAMPLE_WRONG, "%zu are listed", count);
}

static const char *first_id, *last_id;

/* Step 1, then step 2 twice over, with a tag that has moved from the first to the last. */
static void start_history(void)
{
    start_store(2);
    ckpt_store *store = fixture_store("store");
    expect_ok(ckpt_store_tag(store, "run@1", "paper"));
    ckpt_run *run = fixture_run(store, "run");
    ckpt_save_options options = {
        sizeof options,           CKPT_SAVE_OVERWRITE, &(ckpt_metric){"loss", 2}, 1,
        &(const char *){"paper"}, .tag_count = 1};
    expect_ok(ckpt_run_save(run, 2, sample_pieces(2), SAMPLE_PIECES, &options));
    expect_ok(ckpt_run_close(run));
    first_id = id_of(store, "run@1");
    last_id = id_of(store, "run@2");
    ckpt_store_close(store);
}

static int allow_refusal(int status)
{
    return status == CKPT_ENOTFOUND && strstr(ckpt_error_message(), "damaged")
               ? CKPT_OK
               : allow_damage(status);
}

static int allow_nothing(int status)
{
    return status;
}

static int ask_everything(int (*allow)(int status))
{
    TRY(allow(check_ref(reader, "run@latest", last_id, false)));
    TRY(allow(check_ref(reader, "run@paper", last_id, false)));
    TRY(allow(check_ref(reader, "run@best:loss:min", first_id, false)));
    TRY(allow(check_ref(reader, "run@2", last_id, true)));
    return check_list(reader);
}

static int open_and_ask(int (*allow)(int status))
{
    TRY(sample_open(&reader, folder, CKPT_STORE_READ_ONLY));
    int rc = ask_everything(allow);
    ckpt_store_close(reader);
    return rc;
}

static int answers_or_refuses(void)
{
    return open_and_ask(allow_refusal);
}

static int answers(void)
{
    return open_and_ask(allow_nothing);
}

Test(flips, in_metadata_change_no_answer_while_the_root_is_there)
{
    start_history();
    harm_each("metadata/", answers);
}

/* A wrong bit in the marker's version cannot be told from a later format. */
static int answers_or_suspects_the_marker(void)
{
    int rc = answers();
    return rc == CKPT_EVERSION && strstr(ckpt_error_message(), "is damaged") ? CKPT_OK : rc;
}

Test(flips, in_a_record_never_make_a_ref_name_another_checkpoint)
{
    start_history();
    harm_each("log/", answers_or_refuses);
    expect_ok(answers());
}

Test(flips, in_a_snapshot_or_the_marker_change_no_answer)
{
    start_history();
    ckpt_store *store = fixture_store("store");
    take_snapshot(store);
    ckpt_store_close(store);
    harm_each(KEY_SNAPSHOTS, answers);
    harm_each(KEY_MARKER, answers_or_suspects_the_marker);
}

/* ---- Signals and heartbeats, while a save is under way ---- */

static struct {
    struct trial *place;
    const char *name;
    size_t n;
    atomic_size_t size;
    atomic_bool sent;
} message;

/* The other rank finds nothing until the harm is done. */
static int harm_signal(void *arg, const struct fault_event *event)
{
    (void)arg;
    if (!strstr(event->key, message.name))
        return CKPT_OK;
    if (event->op == FAULT_PUT && event->after) {
        int fd =
            open(scratch_format("%s/%s", message.place->folder, event->key), O_RDWR | O_CLOEXEC);
        message.size = size_of(fd);
        if (message.n < 2 * message.size)
            harm(fd, message.size, message.n);
        close(fd);
        message.place->struck = message.sent = true;
    }
    return event->op == FAULT_GET && !event->after && !message.sent ? CKPT_ENOTFOUND : CKPT_OK;
}

static void harm_each_signal(const char *name)
{
    message.name = name;
    message.n = 0;
    do {
        scenario_reset(&save_by_ranks);
        message.sent = false;
        faults_set_hook(harm_signal, NULL);
        ckpt_store *store;
        int rc = scenario_run(&store, &save_by_ranks);
        faults_reset();
        cr_assert(rc != SAMPLE_WRONG && message.sent);
        if (check_store(&save_by_ranks, message.place, message.place->pending, store) != CKPT_OK)
            cr_assert_fail("%s, harm %zu: %s", name, message.n, ckpt_error_message());
        message.n = next_harm(message.size, message.n);
    } while (message.n < 2 * message.size);
}

Test(flips, in_a_signal_leave_the_ranks_agreed)
{
    message.place = scenario_prepare(&save_by_ranks);
    harm_each_signal(".begin");
    harm_each_signal(".outcome");
}

static int is_still_open(void)
{
    const char *report;
    TRY(collect(&report, reader, 0));
    return strcmp(report, "open") == 0 ? CKPT_OK : fail(SAMPLE_WRONG, "gc reports %s", report);
}

/* The save began long ago, so only its heartbeat keeps it open. */
static int compose_old_begin(void *save, struct state *current, struct record *record)
{
    (void)current;
    record->kind = RECORD_BEGIN;
    record->run = "run";
    record->save = *(struct uid *)save;
    record->timeout_ms = 24LL * 60 * 60 * 1000;
    record->time_ms -= 2 * record->timeout_ms;
    return CKPT_OK;
}

Test(flips, in_a_heartbeat_do_not_get_its_save_aborted)
{
    struct uid save = {0};
    expect_ok(random_fill(&save, sizeof save));
    reader = fixture_store("store");
    expect_ok(store_append(reader, compose_old_begin, &save, NULL));
    struct buffer beat = {0};
    envelope_begin(&beat, OBJECT_HEARTBEAT);
    expect_ok(envelope_seal(&beat));
    expect_ok(storage_put(reader->storage, key_of_heartbeat(save, clock_wall_ms()).text,
                          &(ckpt_bytes){beat.data, beat.size}, 1, 0, NULL));
    buffer_free(&beat);
    harm_each("/alive-", is_still_open);
    ckpt_store_close(reader);
}

/* ---- The catalog ---- */

/* The new job knows none of the chunks, so it asks the catalog where they lie. */
static int save_beside_catalog(ckpt_store *store)
{
    ckpt_run *run = open_job(store, "run", RULES(LAST(1), LOWEST("loss", 1)));
    expect_ok(sample_save(run, 3));
    expect_ok(ckpt_run_close(run));
    TRY(was_warned(store) ? fail(SAMPLE_WRONG, "the save gave a warning") : CKPT_OK);
    TRY(sample_load(store, "run@latest", 3));
    TRY(sample_load(store, "run@best", 1));
    const char *kept = fixture_steps(store, "run");
    return strcmp(kept, "1 3") == 0 ? CKPT_OK : fail(SAMPLE_WRONG, "steps %s are kept", kept);
}

static const char *ask_views(ckpt_store *store)
{
    return query_text(store, "SELECT * FROM checkpoints JOIN metrics USING (id), runs ORDER BY 1");
}

static const char *right_rows;

static int query_views(ckpt_store *store)
{
    const char *rows = ask_views(store);
    return strcmp(rows, right_rows) == 0 ? CKPT_OK : fail(SAMPLE_WRONG, "SQL gives %s", rows);
}

/* The file is large and mostly empty, so this takes some of the bytes that are not zero. */
static void harm_catalog(int (*check)(ckpt_store *store))
{
    const char *copy = scratch_path("copy"), *path = scratch_path("copy/catalog.db");
    sample_copy_store(folder, copy);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    size_t size = size_of(fd), passed = 0, tried = 0;
    uint8_t *good = fixture_alloc(size);
    cr_assert_eq(pread(fd, good, size, 0), (ssize_t)size);
    close(fd);
    for (size_t n = 0; n < 2 * size; n++) {
        bool wanted = n < size ? good[n] != 0 : (n - size) % 2000 == 0;
        if (!wanted || passed++ % (sweep_is_thorough ? 1 : 199 * sweep_stride) != 0)
            continue;
        sample_copy_store(folder, copy);
        fd = open(path, O_RDWR | O_CLOEXEC);
        harm(fd, size, n);
        close(fd);
        sample_vouch_for_catalog(copy);
        ckpt_store *store;
        expect_ok(sample_open(&store, copy, 0));
        if (check(store) != CKPT_OK)
            cr_assert_fail("harm %zu: %s", n, ckpt_error_message());
        ckpt_store_close(store);
        tried++;
    }
    cr_assert_gt(tried, 0);
    cr_log_info("the catalog: %zu harms", tried);
}

Test(flips, in_the_catalog_change_nothing_that_is_saved_resolved_loaded_or_kept)
{
    start_store(2);
    harm_catalog(save_beside_catalog);
}

Test(flips, in_the_catalog_change_no_answer_to_sql)
{
    start_store(2);
    ckpt_store *store = fixture_store("store");
    right_rows = ask_views(store);
    ckpt_store_close(store);
    harm_catalog(query_views);
}
