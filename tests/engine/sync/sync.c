#include "engine/sync/sync.h"
#include "engine/store/store.h"
#include "tests/support/upkeep.h"

#include <math.h>

static void save_one(ckpt_run *run, int64_t step, ckpt_save_options options)
{
    ckpt_piece w = fixture_tensor("w", 100 * KIB, (uint64_t)step);
    options.struct_size = sizeof options;
    expect_ok(ckpt_run_save(run, step, &w, 1, &options));
}

static void attach(ckpt_store *store, const char *address, const char *text)
{
    ckpt_op *op;
    scratch_write(scratch_path("results.txt"), text, strlen(text));
    expect_ok(ckpt_store_attach(&op, store, address, scratch_path("results.txt"), NULL));
    expect_ok(fixture_finish(op));
}

static ckpt_store *source, *destination;
static ckpt_run *job;

static void open_both(void)
{
    fixture_in_memory();
    source = fixture_store("source");
    destination = fixture_store("destination");
    job = fixture_run(source, "run");
}

static void close_both(void)
{
    ckpt_run_close(job);
    ckpt_store_close(source);
    ckpt_store_close(destination);
}

TestSuite(sync, .init = open_both, .fini = close_both);

Test(sync, carries_ids_metrics_tags_metadata_attachments_and_policy)
{
    const char *tag = "good";
    save_one(job, 1,
             (ckpt_save_options){.metrics = &(ckpt_metric){"loss", NAN}, .metric_count = 1});
    save_one(job, 2, (ckpt_save_options){.tags = &tag, .tag_count = 1, .metadata = "{\"lr\": 3}"});
    attach(source, "run@2", "accuracy 0.9");
    ckpt_rule rule = {.struct_size = sizeof rule, .kind = CKPT_KEEP_LAST, .count = 1};
    expect_ok(ckpt_store_set_policy(source, "run", &rule, 1));
    expect_ok(sync_stores(source, destination, NULL));

    ckpt_list *here, *there;
    expect_ok(ckpt_store_list(&here, source, "run", 0));
    expect_ok(ckpt_store_list(&there, destination, "run", CKPT_LIST_METADATA));
    cr_assert_eq(ckpt_list_count(there), 2);
    const ckpt_info *second = ckpt_list_get(there, 1);
    cr_assert(isnan(ckpt_list_get(there, 0)->metrics[0].value));
    cr_assert_str_eq(second->id, ckpt_list_get(here, 1)->id);
    cr_assert_str_eq(second->parent, ckpt_list_get(here, 0)->id);
    cr_assert_str_eq(second->tags[0], "good");
    cr_assert_str_eq(second->metadata, "{\"lr\": 3}");
    cr_assert_str_eq(second->attachments[0], "results.txt");
    ckpt_piece w = fixture_tensor("w", 100 * KIB, 2);
    expect_ok(fixture_compare(destination, "run@good", &w, 1));
    ckpt_table *rules;
    expect_ok(ckpt_store_policy(&rules, destination, "run"));
    cr_assert_str_eq(ckpt_table_get(rules, 0, 1)->text, "keep-last 1");
    ckpt_table_free(rules);
    ckpt_list_free(here);
    ckpt_list_free(there);

    size_t records = fixture_objects("destination", "log/").count;
    expect_ok(sync_stores(source, destination, NULL));
    cr_assert_eq(fixture_objects("destination", "log/").count, records);
}

Test(sync, sends_only_the_chunks_that_are_missing)
{
    ckpt_piece pieces[] = {fixture_tensor("frozen", 8 * MIB, 1), fixture_tensor("w", 64 * KIB, 2)};
    expect_ok(ckpt_run_save(job, 1, pieces, 2, NULL));
    expect_ok(sync_stores(source, destination, NULL));
    pieces[1] = fixture_tensor("w", 64 * KIB, 3);
    expect_ok(ckpt_run_save(job, 2, pieces, 2, NULL));
    ckpt_op *op;
    expect_ok(ckpt_store_sync(&op, source, destination, NULL, 0));
    ckpt_progress sent = fixture_progress(op);
    cr_assert_lt(sent.written_bytes, 68 * KIB);
    cr_assert_eq(sent.reused_bytes, 8 * MIB);
    expect_ok(fixture_compare(destination, "run@2", pieces, 2));
}

Test(sync, a_late_metric_and_tag_follow)
{
    save_one(job, 1, (ckpt_save_options){0});
    expect_ok(sync_stores(source, destination, NULL));
    expect_ok(ckpt_store_set_metrics(source, "run@1", &(ckpt_metric){"acc", 0.5}, 1));
    expect_ok(ckpt_store_tag(source, "run@1", "late"));
    expect_ok(sync_stores(source, destination, NULL));
    ckpt_list *there;
    expect_ok(ckpt_store_resolve(&there, destination, "run@late", 0));
    cr_assert_eq(ckpt_list_get(there, 0)->metrics[0].value, 0.5);
    ckpt_list_free(there);
}

Test(sync, a_tag_is_not_moved_back_from_a_checkpoint_that_the_source_never_had)
{
    const char *tag = "good";
    ckpt_save_options tagged = {.tags = &tag, .tag_count = 1};
    save_one(job, 1, tagged);
    expect_ok(sync_stores(source, destination, NULL));
    ckpt_run *successor = fixture_run(destination, "run");
    save_one(successor, 2, tagged);
    expect_ok(ckpt_run_close(successor));
    expect_ok(sync_stores(source, destination, NULL));
    ckpt_piece w = fixture_tensor("w", 100 * KIB, 2);
    expect_ok(fixture_compare(destination, "run@good", &w, 1));

    /* Once the source has both, a person who moves the tag back means it. */
    expect_ok(sync_stores(destination, source, NULL));
    expect_ok(ckpt_store_tag(source, "run@1", tag));
    expect_ok(sync_stores(source, destination, NULL));
    w = fixture_tensor("w", 100 * KIB, 1);
    expect_ok(fixture_compare(destination, "run@good", &w, 1));
}

Test(sync, a_best_only_checkpoint_that_is_saved_again_becomes_an_ordinary_one_there)
{
    const ckpt_rule rules[] = {{sizeof(ckpt_rule), CKPT_KEEP_LAST, 2, NULL, 0},
                               {sizeof(ckpt_rule), CKPT_KEEP_LOWEST, 1, "loss", 0}};
    expect_ok(ckpt_store_set_policy(source, "run", rules, 2));
    ckpt_metric loss = {"loss", 2};
    save_one(
        job, 1,
        (ckpt_save_options){.flags = CKPT_SAVE_BEST_ONLY, .metrics = &loss, .metric_count = 1});
    expect_ok(sync_stores(source, destination, NULL));
    save_one(job, 1, (ckpt_save_options){0});
    loss.value = 1;
    save_one(job, 2, (ckpt_save_options){.metrics = &loss, .metric_count = 1});
    expect_ok(sync_stores(source, destination, NULL));
    cr_assert_str_eq(fixture_steps(destination, "run"), "1 2");
}

Test(sync, copies_no_removal_and_skips_what_the_destination_removed)
{
    for (int64_t step = 1; step <= 3; step++)
        save_one(job, step, (ckpt_save_options){0});
    expect_ok(sync_stores(source, destination, "run"));
    expect_ok(ckpt_store_remove(source, "run@1", 0));
    expect_ok(ckpt_store_remove(destination, "run@2", 0));
    expect_ok(sync_stores(source, destination, "run"));
    cr_assert_str_eq(fixture_steps(destination, "run"), "1 3");
}

Test(sync, keeps_the_order_after_a_rollback)
{
    save_one(job, 500, (ckpt_save_options){0});
    save_one(job, 1000, (ckpt_save_options){0});
    ckpt_checkpoint *resumed;
    ckpt_resume_options back = {.struct_size = sizeof back, .ref = "500"};
    expect_ok(ckpt_run_resume(&resumed, job, &back));
    ckpt_checkpoint_close(resumed);
    save_one(job, 600, (ckpt_save_options){0});
    expect_ok(sync_stores(source, destination, "run@latest"));
    cr_assert_str_eq(fixture_steps(destination, "run"), "600");
    expect_ok(sync_stores(source, destination, NULL));
    cr_assert_str_eq(fixture_steps(destination, "run"), "500 1000 600");
}

Test(sync, a_checkpoint_brings_its_base)
{
    save_one(job, 1, (ckpt_save_options){0});
    ckpt_run *tuned = fixture_run(source, "tuned");
    save_one(tuned, 7, (ckpt_save_options){.base = "run@1"});
    expect_ok(ckpt_run_close(tuned));
    expect_ok(sync_stores(source, destination, "tuned@7"));
    expect_error(ckpt_store_remove(destination, "run@1", 0), CKPT_ECONFLICT, "base");
}

Test(sync, a_base_that_the_destination_has_removed_comes_back)
{
    save_one(job, 1, (ckpt_save_options){0});
    expect_ok(sync_stores(source, destination, NULL));
    expect_ok(ckpt_store_remove(destination, "run@1", 0));
    save_one(job, 2, (ckpt_save_options){.base = "run@1"});
    expect_ok(sync_stores(source, destination, NULL));
    cr_assert_str_eq(fixture_steps(destination, "run"), "1 2");
    expect_ok(verify(NULL, destination, NULL));
}

Test(sync, an_object_that_the_destination_loses_is_no_skipped_checkpoint)
{
    save_one(job, 1, (ckpt_save_options){0});
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .status = CKPT_ENOTFOUND});
    expect_error(sync_stores(source, destination, NULL), CKPT_EIO, "copying run@1");
}

/* Repairs run@1 from the donor between the sync's listing and its reading, and drops its old
 * form. */
static int repair_once(void *donor, const struct fault_event *event)
{
    static atomic_bool done;
    if (event->op != FAULT_GET || !strstr(event->key, "/root") || atomic_exchange(&done, true))
        return CKPT_OK;
    ckpt_op *op;
    TRY(ckpt_store_repair(&op, source, donor));
    TRY(fixture_finish(op));
    TRY(ckpt_store_gc(&op, source, NULL));
    return fixture_finish(op);
}

Test(sync, a_checkpoint_that_is_repaired_under_it_is_copied)
{
    save_one(job, 1, (ckpt_save_options){0});
    ckpt_store *donor = fixture_store("donor");
    expect_ok(sync_stores(source, donor, NULL));
    fixture_flip(fixture_objects("source", "/pack-").paths[0], 1000);
    ckpt_piece w = fixture_tensor("w", 100 * KIB, 1);
    expect_error(fixture_compare(source, "run@1", &w, 1), CKPT_ECORRUPT, "damaged");
    background_finish(source); /* they read roots too, and only the sync may set off the hook */
    background_finish(donor);
    faults_set_hook(repair_once, donor);
    expect_ok(sync_stores(source, destination, NULL));
    faults_reset();
    expect_ok(fixture_compare(destination, "run@1", &w, 1));
    ckpt_store_close(donor);
}

Test(sync, results_of_a_removed_checkpoint_arrive)
{
    save_one(job, 1, (ckpt_save_options){0});
    attach(source, "run@1", "kept");
    expect_ok(ckpt_store_remove(source, "run@1", 0));
    expect_ok(sync_stores(source, destination, NULL));
    cr_assert_str_eq(fixture_steps(destination, "run"), "");
    ckpt_checkpoint *results;
    expect_ok(ckpt_checkpoint_open_attachment(&results, destination, "run@1", "results.txt"));
    cr_assert_not_null(ckpt_checkpoint_find(results, CKPT_FILE, "results.txt", CKPT_SHARED));
    ckpt_checkpoint_close(results);
}

Test(sync, a_damaged_checkpoint_is_named_and_the_rest_are_copied)
{
    save_one(job, 1, (ckpt_save_options){0});
    fixture_flip(fixture_objects("source", "/pack-").paths[0], 1000);
    save_one(job, 2, (ckpt_save_options){0});
    expect_error(sync_stores(source, destination, NULL), CKPT_ECORRUPT,
                 "run@1 is damaged: tensor \"w\"");
    cr_assert_str_eq(fixture_steps(destination, "run"), "2");
}

Test(sync, a_copy_that_is_known_to_be_damaged_there_is_sent_again)
{
    save_one(job, 1, (ckpt_save_options){0});
    expect_ok(sync_stores(source, destination, NULL));
    fixture_flip(fixture_objects("destination", "/pack-").paths[0], 1000);
    ckpt_piece w = fixture_tensor("w", 100 * KIB, 1);
    expect_error(fixture_compare(destination, "run@1", &w, 1), CKPT_ECORRUPT, "damaged");
    save_one(job, 2, (ckpt_save_options){0});
    expect_ok(sync_stores(source, destination, NULL));
    cr_assert_str_eq(fixture_steps(destination, "run"), "1 2");
    expect_ok(fixture_compare(destination, "run@1", &w, 1));
}

Test(sync, a_run_that_keeps_everything_there_is_given_no_policy)
{
    expect_ok(ckpt_store_set_policy(source, "run", RULES(LAST(1))));
    for (int64_t step = 1; step <= 3; step++) {
        save_one(job, step, (ckpt_save_options){0});
        expect_ok(sync_stores(source, destination, NULL));
        if (step == 1)
            expect_ok(ckpt_store_set_policy(destination, "run", NULL, 0));
    }
    cr_assert_str_eq(fixture_steps(destination, "run"), "1 2 3");
    cr_assert_not_null(strstr(take_warnings(destination), "keeps everything"));
}

Test(sync, a_run_gets_no_policy_with_named_checkpoints_or_as_a_base)
{
    for (int64_t step = 1; step <= 3; step++)
        save_one(job, step, (ckpt_save_options){0});
    ckpt_run *tuned = fixture_run(source, "tuned");
    save_one(tuned, 7, (ckpt_save_options){.base = "run@1"});
    expect_ok(ckpt_run_close(tuned));
    expect_ok(ckpt_store_set_policy(source, "run", RULES(LAST(1))));
    ckpt_op *op;
    expect_ok(
        ckpt_store_sync(&op, source, destination, (const char *[]){"tuned", "run@2", "run@3"}, 3));
    expect_ok(fixture_finish(op));
    cr_assert_str_eq(fixture_steps(destination, "run"), "1 2 3");
    expect_text(query_text(destination, "SELECT run, rule FROM policies"), "");
}

Test(sync, a_commit_that_is_visible_there_counts_only_once_it_is_durable)
{
    save_one(job, 1, (ckpt_save_options){0});
    faults_add((struct fault){.ops = FAULT_SYNC, .status = CKPT_EIO});
    faults_add((struct fault){
        .ops = FAULT_PUT, .key = "log/", .skip = 1, .after = true, .status = CKPT_EIO});
    expect_error(sync_stores(source, destination, NULL), CKPT_EUNKNOWN, "outcome unknown");
    cr_assert_str_eq(fixture_steps(destination, "run"), "1");
    cr_assert_eq(sync_stores(source, destination, NULL), CKPT_EIO);
    faults_reset();
    expect_ok(sync_stores(source, destination, NULL));
}

Test(sync, a_wrong_name_or_the_same_store_is_refused_before_any_write)
{
    save_one(job, 1, (ckpt_save_options){0});
    expect_error(sync_stores(source, destination, "typo"), CKPT_ENOTFOUND, "runs: run");
    expect_error(sync_stores(source, source, NULL), CKPT_EINVAL, "itself");
    cr_assert_eq(fixture_objects("destination", "").count, 0);
}

static int sync_in_stages(struct meter *meter)
{
    struct syncer staged = {.meter = meter};
    copier_init(&staged.copier, source, destination, NULL);
    staged.copier.stage_bytes = 2 * MIB;
    int rc = sync_run(&staged, "run");
    copier_free(&staged.copier);
    return rc;
}

Test(sync, an_interrupted_checkpoint_goes_on_where_it_stopped)
{
    ckpt_piece pieces[] = {fixture_tensor("w", 10 * MIB, 1), fixture_tensor("tied", 10 * MIB, 1)};
    expect_ok(ckpt_run_save(job, 1, pieces, 2, NULL));
    /* Stages of 2 and 4 MiB arrive, and the third does not. */
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .skip = 2, .status = CKPT_EIO});
    struct meter first = {0}, second = {0};
    expect_error(sync_in_stages(&first), CKPT_EIO, "copying run@1");
    cr_assert_str_eq(fixture_steps(destination, "run"), "");

    faults_reset();
    expect_ok(sync_in_stages(&second));
    cr_assert_lt(second.written_bytes, 4 * MIB + 16 * KIB);
    cr_assert_eq(second.done_bytes, 20 * MIB);
    cr_assert_eq(second.total_bytes, 20 * MIB);
    ckpt_op *op;
    expect_ok(ckpt_store_gc(&op, destination, NULL));
    expect_ok(fixture_finish(op));
    expect_ok(fixture_compare(destination, "run@1", pieces, 2));
    cr_assert_eq(fixture_objects("destination", "/root").count, 1);
}

Test(sync, stages_are_given_up_where_nothing_can_be_reused)
{
    for (int64_t count = 1; count <= 2; count++) {
        ckpt_rule rule = {.struct_size = sizeof rule, .kind = CKPT_KEEP_LAST, .count = count};
        expect_ok(ckpt_store_set_policy(destination, "other", &rule, 1));
    }
    ckpt_store_close(destination);
    fixture_flip(fixture_objects("destination", "log/").paths[0], -1);
    destination = fixture_store("destination");
    ckpt_piece w = fixture_tensor("w", 9 * MIB, 1);
    expect_ok(ckpt_run_save(job, 1, &w, 1, NULL));
    struct meter sent = {0};
    expect_ok(sync_in_stages(&sent));
    cr_assert_lt(sent.written_bytes, (2 + 4 + 9 + 1) * MIB);
    expect_ok(fixture_compare(destination, "run@1", &w, 1));
}

Test(sync, cleanup_takes_what_an_abandoned_sync_sent_once_it_is_old)
{
    ckpt_piece w = fixture_tensor("w", 4 * MIB, 1);
    expect_ok(ckpt_run_save(job, 1, &w, 1, NULL));
    faults_add((struct fault){.ops = FAULT_PUT, .key = "/pack-", .skip = 1, .status = CKPT_EIO});
    expect_error(sync_in_stages(&(struct meter){0}), CKPT_EIO, "copying run@1");
    ckpt_op *op;
    expect_ok(ckpt_store_gc(&op, destination, NULL));
    expect_ok(fixture_finish(op));
    cr_assert_eq(fixture_objects("destination", "/pack-").count, 1);
    expect_ok(ckpt_store_gc(&op, destination, &(ckpt_gc_options){sizeof(ckpt_gc_options), 1}));
    expect_ok(fixture_finish(op));
    cr_assert_eq(fixture_objects("destination", "saves/").count, 0);
}
