/* Addresses, the edits that they aim, and what a miss says. */
#include "engine/manifest/summary.h"
#include "tests/support/upkeep.h"

#include <fcntl.h>
#include <math.h>
#include <sys/stat.h>

static ckpt_store *store;

/* Step 9 has the lowest loss, 10 the highest pass@1, and 100 is the latest. */
static void fill_store(void)
{
    store = fixture_store("store");
    ckpt_run *run =
        open_job(store, "sweep/a", RULES(LAST(5), LOWEST("loss", 1), HIGHEST("pass@1", 1)));
    static const int64_t steps[] = {9, 10, 100};
    for (int i = 0; i < 3; i++) {
        ckpt_metric metrics[] = {{"loss", i}, {"pass@1", i == 1}, {"speed", i}};
        expect_ok(save_with(run, steps[i],
                            (ckpt_save_options){.metrics = metrics,
                                                .metric_count = 3,
                                                .tags = &(const char *){"paper"},
                                                .tag_count = i == 1,
                                                .metadata = "{\"lr\": 3e-4}"}));
    }
    expect_ok(ckpt_run_close(run));
}

static void close_store(void)
{
    ckpt_store_close(store);
}

TestSuite(refs, .init = fill_store, .fini = close_store);

Test(refs, each_kind_names_its_checkpoint)
{
    const char *id = id_of(store, "sweep/a@10");
    const struct {
        const char *ref;
        int64_t step;
    } cases[] = {{"", 100},
                 {"@latest", 100},
                 {"@9", 9},
                 {"@best", 9},
                 {"@best:loss", 9},
                 {"@best:pass@1", 10},
                 {"@best:loss:max", 100},
                 {"@best:speed:min", 9},
                 {"@paper", 10},
                 {scratch_format("@%s", id), 10},
                 {scratch_format("@%.8s", id), 10}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_ok(load_step(store, scratch_format("sweep/a%s", cases[i].ref), cases[i].step));
}

Test(refs, a_miss_lists_what_exists)
{
    expect_error(try_resolve(store, "sweep"), CKPT_ENOTFOUND, "no run \"sweep\" (runs: sweep/a)");
    static const char *const refs[] = {"11", "", "-9", "papr", "99999999999999999999999"};
    for (size_t i = 0; i < COUNT_OF(refs); i++)
        expect_error(try_resolve(store, scratch_format("sweep/a@%s", refs[i])), CKPT_ENOTFOUND,
                     "does not exist (steps, newest first: 100, 10, 9; tags: paper)");
    const char *metrics = "(metrics: loss, pass@1, speed)";
    expect_error(try_resolve(store, "sweep/a@best:los"), CKPT_ENOTFOUND, metrics);
    expect_error(try_resolve(store, "sweep/a@best:los:min"), CKPT_ENOTFOUND, metrics);
    expect_error(try_resolve(store, "sweep/a@best:speed"), CKPT_ENOTFOUND, "best:speed:min");
    expect_error(try_resolve(store, "@9"), CKPT_EINVAL, "a run needs a name");
    ckpt_table *table;
    expect_error(ckpt_store_prune(&table, store, "b", 0), CKPT_ENOTFOUND, "(runs: sweep/a)");
    expect_error(ckpt_store_policy(&table, store, "b"), CKPT_ENOTFOUND, "(runs: sweep/a)");
    expect_error(verify(NULL, store, "b"), CKPT_ENOTFOUND, "(runs: sweep/a)");
}

Test(refs, a_long_list_of_choices_ends_in_a_count)
{
    for (int i = 0; i < 8; i++)
        expect_ok(ckpt_store_set_policy(store, scratch_format("%0200d", i), RULES(LAST(1))));
    expect_error(try_resolve(store, "b"), CKPT_ENOTFOUND, " and 7 more)");
}

Test(refs, file_times_do_not_decide_what_is_latest)
{
    reopen(&store, "store");
    struct fixture_files files = fixture_objects("store", "");
    uint64_t seed = 1;
    for (size_t i = 0; i < files.count; i++) {
        struct timespec time = {.tv_sec = (time_t)(fixture_random(&seed) % 4000000000u)};
        cr_assert_eq(utimensat(AT_FDCWD, files.paths[i], (struct timespec[]){time, time}, 0), 0);
    }
    expect_ok(collect(NULL, store, 0));
    expect_ok(load_step(store, "sweep/a", 100));
    expect_text(fixture_steps(store, "sweep/a"), "9 10 100");
}

Test(refs, a_tag_moves_guards_its_checkpoint_and_can_be_deleted)
{
    expect_ok(ckpt_store_tag(store, "sweep/a@9", "paper"));
    cr_assert_eq(step_of(store, "sweep/a@paper"), 9);
    expect_error(ckpt_store_untag(store, "sweep/a@10", "paper"), CKPT_ENOTFOUND, "is on step 9");
    expect_error(ckpt_store_remove(store, "sweep/a@9", 0), CKPT_ECONFLICT, "tagged \"paper\"");
    expect_ok(ckpt_store_untag(store, "sweep/a@paper", "paper"));
    expect_error(ckpt_store_untag(store, "sweep/a", "paper"), CKPT_ENOTFOUND, "is not a tag");

    expect_ok(ckpt_store_tag(store, "sweep/a@10", "final"));
    expect_ok(ckpt_store_remove(store, "sweep/a@final", CKPT_REMOVE_TAGGED));
    expect_error(try_resolve(store, "sweep/a@final"), CKPT_ENOTFOUND, "tags: none");
    static const char *const bad[] = {"", "12", "latest", "best", "a:b", "a@b", "a\tb", NULL};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        expect_error(ckpt_store_tag(store, "sweep/a", bad[i]), CKPT_EINVAL, "tag");
}

Test(refs, a_removed_checkpoint_keeps_its_metrics_and_metadata_and_takes_more)
{
    expect_ok(ckpt_store_remove(store, "sweep/a@9", 0));
    expect_error(try_resolve(store, "sweep/a@9"), CKPT_ENOTFOUND, "has been removed");
    expect_error(ckpt_store_tag(store, "sweep/a@9", "late"), CKPT_ENOTFOUND, "has been removed");
    expect_ok(
        ckpt_store_set_metrics(store, "sweep/a@9", (ckpt_metric[]){{"loss", -5}, {"f1", NAN}}, 2));
    cr_assert_eq(step_of(store, "sweep/a@best"), 10);
    reopen(&store, "store");
    ckpt_list *list;
    expect_ok(
        ckpt_store_resolve(&list, store, "sweep/a@9", CKPT_LIST_REMOVED | CKPT_LIST_METADATA));
    const ckpt_info *info = ckpt_list_get(list, 0);
    cr_assert(info->state == CKPT_STATE_REMOVED && info->removed_ms >= info->created_ms);
    cr_assert(info->metric_count == 4 && isnan(info->metrics[0].value) &&
              info->metrics[1].value == -5);
    expect_text(info->metadata, "{\"lr\": 3e-4}");
    ckpt_list_free(list);
}

static void attach(const char *address, const char *text)
{
    scratch_write(scratch_path("scores.txt"), text, strlen(text));
    ckpt_op *op;
    expect_ok(ckpt_store_attach(&op, store, address, scratch_path("scores.txt"), "eval"));
    expect_ok(fixture_finish(op));
}

static const char *attached_text(const char *address)
{
    ckpt_checkpoint *files;
    expect_ok(ckpt_checkpoint_open_attachment(&files, store, address, "eval"));
    ckpt_piece file = {.struct_size = sizeof file,
                       .kind = CKPT_FILE,
                       .name = "scores.txt",
                       .data = fixture_alloc(64),
                       .size = 63};
    expect_ok(ckpt_checkpoint_load(files, &file, 1));
    ckpt_checkpoint_close(files);
    return file.data;
}

Test(refs, an_attachment_outlives_the_weights_until_it_is_detached)
{
    attach("sweep/a@9", "first");
    expect_ok(ckpt_store_set_policy(store, "sweep/a", RULES(LAST(1))));
    save_steps(store, "sweep/a", 101, 101);
    reopen(&store, "store");
    expect_text(fixture_steps(store, "sweep/a"), "10 101");
    expect_text(attached_text("sweep/a@9"), "first");
    attach("sweep/a@9", "second");
    reopen(&store, "store");
    expect_whole_and_clean("store");
    expect_text(attached_text("sweep/a@9"), "second");
    expect_text(query_text(store, "SELECT step, name FROM attachments"), "9|eval");

    expect_error(ckpt_store_detach(store, "sweep/a@9", "evl"), CKPT_ENOTFOUND,
                 "(attachments: eval)");
    expect_ok(ckpt_store_detach(store, "sweep/a@9", "eval"));
    reopen(&store, "store");
    cr_assert_eq(fixture_objects("store", "/root").count, 2);
}

Test(refs, a_miss_by_a_very_long_name_still_says_why)
{
    char *ref = memset(fixture_alloc(100001), 'x', 100000);
    expect_error(try_resolve(store, scratch_format("sweep/a@%s", ref)), CKPT_ENOTFOUND,
                 "x does not exist (steps");
    ckpt_list *list;
    expect_error(ckpt_store_list(&list, store, ref, 0), CKPT_ENOTFOUND, "(runs: sweep/a");
}

Test(refs, tags_that_come_in_any_order_are_each_found_and_listed_by_name)
{
    static const char *const tags[] = {"m", "z", "a", "n", "m", "b"};
    for (size_t i = 0; i < COUNT_OF(tags); i++)
        expect_ok(ckpt_store_tag(store, i < 4 ? "sweep/a@9" : "sweep/a@10", tags[i]));
    expect_error(try_resolve(store, "sweep/a@c"), CKPT_ENOTFOUND, "tags: a, b, m, n, paper, z)");
    cr_assert(step_of(store, "sweep/a@m") == 10 && step_of(store, "sweep/a@z") == 9);
}

Test(refs, metadata_that_is_nested_too_deep_is_past_a_limit)
{
    char *json = memset(memset(fixture_alloc(6001), ']', 6000), '[', 3000);
    expect_error(metadata_check(json), CKPT_ELIMIT, "nested past the limit of 2048");
}
