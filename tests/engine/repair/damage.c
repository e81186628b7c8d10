/* Rotten bytes in packs and manifests: who notices, who is spared, and how they are repaired. */
#include "tests/support/upkeep.h"

#include <unistd.h>

static ckpt_store *store, *donor;
static ckpt_run *run;
static const char *report;

static void open_store(void)
{
    store = fixture_store("store");
}

static void close_all(void)
{
    ckpt_run_close(run);
    ckpt_store_close(store);
    ckpt_store_close(donor);
    run = NULL;
    store = donor = NULL;
}

TestSuite(damage, .init = open_store, .fini = close_all);

/* A frozen tensor, in a pack of its own that every step shares, and one that changes. */
static const ckpt_piece *state_at(int64_t step)
{
    ckpt_piece *pieces = fixture_alloc(2 * sizeof *pieces);
    pieces[0] = fixture_tensor("frozen", 70 * KIB, 0);
    pieces[0].flags = CKPT_PIECE_FROZEN;
    pieces[1] = fixture_tensor("head", 70 * KIB, (uint64_t)step);
    return pieces;
}

static void save_two_steps(void)
{
    run = fixture_run(store, "run");
    expect_ok(ckpt_run_save(run, 1, state_at(1), 1, NULL));
    expect_ok(ckpt_run_save(run, 2, state_at(2), 2, NULL));
}

static const char *frozen_pack(void)
{
    return file_of(store, "store", "run@1", "pack-");
}

static void spoil(const char *address, const char *name)
{
    fixture_flip(file_of(store, "store", address, name), 30);
}

static const char *states(void)
{
    return query_text(store,
                      "SELECT state FROM checkpoints WHERE run = 'run' ORDER BY generation, step");
}

static void copy_to_donor(const char *address)
{
    donor = fixture_store("donor");
    expect_ok(sync_stores(store, donor, address));
}

Test(damage, a_load_names_the_tensor_and_the_running_job_does_not_inherit_it)
{
    save_two_steps();
    fixture_flip(frozen_pack(), 100);
    ckpt_store *reader = fixture_store("store");
    expect_error(fixture_compare(reader, "run@2", state_at(2), 2), CKPT_ECORRUPT,
                 "run@2 is damaged: tensor \"frozen\"");
    expect_ok(fixture_compare(reader, "run@2", state_at(2) + 1, 1));
    ckpt_store_close(reader);
    expect_ok(ckpt_run_save(run, 3, state_at(3), 2, NULL));
    expect_ok(fixture_compare(store, "run@3", state_at(3), 2));
}

Test(damage, a_new_job_checks_what_it_reuses_although_nobody_has_noticed)
{
    save_two_steps();
    fixture_flip(frozen_pack(), 100);
    close_all();
    open_store();
    run = fixture_run(store, "other");
    expect_ok(ckpt_run_save(run, 3, state_at(3), 2, NULL));
    cr_assert_not_null(strstr(take_warnings(store), "are written afresh"));
    expect_ok(verify(NULL, store, "other"));
}

Test(damage, verify_names_each_checkpoint_and_tensor_and_reads_shared_chunks_once)
{
    save_two_steps();
    expect_ok(ckpt_run_save(run, 3, state_at(3), 2, NULL));
    close_all(); /* or the job would be reading too */
    open_store();
    uint64_t before = faults_bytes(FAULT_GET, "/pack-");
    expect_ok(verify(&report, store, NULL));
    expect_text(report, "");
    cr_assert_lt(faults_bytes(FAULT_GET, "/pack-") - before, 4 * 70 * KIB);

    spoil("run@2", "pack-");
    expect_ok(verify(&report, store, "run@3"));
    expect_error(verify(&report, store, NULL), CKPT_ECORRUPT, "run@2 is damaged: \"head\"");
    expect_text(states(), "live; damaged; live");
    unlink(frozen_pack());
    expect_error(verify(&report, store, NULL), CKPT_ECORRUPT, "3 checkpoints");
    expect_text(report, "run|1|frozen; run|2|frozen; run|2|head; run|3|frozen");
}

Test(damage, verify_finds_a_change_to_any_byte_of_any_object_of_a_save)
{
    fixture_in_memory();
    reopen(&store, "store");
    run = fixture_run(store, "run");
    ckpt_piece w = fixture_tensor("w", 16, 1);
    expect_ok(ckpt_run_save(run, 1, &w, 1, NULL));
    close_all();
    store = fixture_store_with("store", (ckpt_store_options){.flags = CKPT_STORE_READ_ONLY});
    struct fixture_files files = fixture_objects("store", "saves/");
    for (size_t i = 0; i < files.count; i++) {
        uint64_t size = fixture_objects("store", strstr(files.paths[i], "saves/")).bytes;
        for (int64_t at = 0; at < (int64_t)size; at += 3) {
            fixture_flip(files.paths[i], at);
            expect_error(verify(NULL, store, NULL), CKPT_ECORRUPT, "run@1 is damaged");
            fixture_flip(files.paths[i], at);
        }
    }
    expect_ok(verify(NULL, store, NULL));
    cr_assert_eq(fixture_objects("store", "log/").count, 2);
}

Test(damage, an_error_in_reading_is_not_damage)
{
    save_two_steps();
    faults_add((struct fault){.ops = FAULT_GET, .key = "/pack-", .status = CKPT_EACCESS});
    expect_error(verify(NULL, store, NULL), CKPT_EACCESS, "");
    ckpt_checkpoint *resumed;
    ckpt_resume_options options = {.struct_size = sizeof options,
                                   .pieces = state_at(2),
                                   .piece_count = 1,
                                   .flags = CKPT_RESUME_ALLOW_UNUSED};
    expect_error(ckpt_run_resume(&resumed, run, &options), CKPT_EACCESS, "");
    faults_reset();
    expect_text(states(), "live; live");
}

Test(damage, resume_falls_back_and_says_so)
{
    save_steps(store, "run", 1, 4);
    spoil("run@4", "root");
    spoil("run@3", "pack-");
    run = fixture_run(store, "run");
    int64_t step;
    expect_error(resume_step(&step, run, "3", CKPT_RESUME_AUTO), CKPT_ECORRUPT, "run@3 is damaged");
    cr_assert_eq(must_resume(run, NULL), 2);
    cr_assert_not_null(
        strstr(take_warnings(store), "resumed from run@2, because run@4 is damaged"));
    cr_assert_eq(step_of(store, "run"), 2);
    expect_text(take_warnings(store), "run@4 is damaged, so the latest checkpoint is step 2\n");
    cr_assert_eq(must_resume(run, NULL), 2);
    cr_assert_not_null(strstr(take_warnings(store), "run@4 is known to be damaged"));
    expect_ok(save_step(run, 3));
    expect_ok(load_step(store, "run", 3));
}

Test(damage, resume_fails_if_checkpoints_exist_and_none_loads)
{
    save_steps(store, "run", 1, 2);
    spoil("run@1", "part-");
    spoil("run@2", "pack-");
    run = fixture_run(store, "run");
    int64_t step;
    for (int i = 0; i < 2; i++)
        expect_error(resume_step(&step, run, NULL, CKPT_RESUME_AUTO), CKPT_ECORRUPT,
                     "none of them loads");
    expect_error(try_resolve(store, "run"), CKPT_ECORRUPT, "every checkpoint");
}

Test(damage, repair_takes_chunks_from_another_store_and_keeps_ids_and_tags)
{
    save_two_steps();
    expect_ok(ckpt_store_tag(store, "run@1", "paper"));
    const char *id = id_of(store, "run@1");
    fixture_flip(frozen_pack(), 100);
    expect_error(repair(&report, store, NULL), CKPT_ECORRUPT, "without another store");
    expect_text(report, "damaged|1; damaged|2");

    donor = fixture_store("donor");
    ckpt_run *unrelated = fixture_run(donor, "unrelated");
    expect_ok(ckpt_run_save(unrelated, 9, state_at(9), 2, NULL));
    expect_ok(ckpt_run_close(unrelated));
    expect_ok(repair(&report, store, donor));
    expect_text(report, "mended|1; mended|2");
    expect_text(id_of(store, "run@paper"), id);
    expect_text(states(), "live; live");
    expect_ok(fixture_compare(store, "run@2", state_at(2), 2));
    close_all();
    expect_whole_and_clean("store");
    cr_assert_eq(fixture_objects("store", "/pack-").count, 2);
}

Test(damage, repair_uses_a_second_copy_of_the_chunk_in_the_same_store)
{
    save_two_steps();
    fixture_flip(frozen_pack(), 100);
    expect_error(verify(NULL, store, "run@1"), CKPT_ECORRUPT, "frozen");
    ckpt_run *import =
        fixture_run_with(store, "other", (ckpt_run_options){.flags = CKPT_RUN_IMPORT});
    expect_ok(ckpt_run_save(import, 3, state_at(3), 2, NULL));
    expect_ok(ckpt_run_close(import));
    close_all();
    unlink(scratch_path("store/catalog.db"));
    open_store();
    expect_ok(repair(&report, store, NULL));
    expect_text(report, "mended|1; mended|2");
    expect_ok(repair(&report, store, NULL));
    expect_text(report, "");
    close_all();
    expect_whole_and_clean("store");
}

Test(damage, repair_takes_a_manifest_from_a_copy_of_the_checkpoint)
{
    save_two_steps();
    copy_to_donor("run@2");
    spoil("run@2", "root");
    expect_error(repair(&report, store, NULL), CKPT_ECORRUPT, "manifest");
    /* A donor that cannot be read is not one that lacks it. */
    faults_add((struct fault){.ops = FAULT_GET,
                              .key = strstr(fixture_objects("donor", "/root").paths[0], "saves/"),
                              .status = CKPT_EIO});
    expect_error(repair(&report, store, donor), CKPT_EIO, "injected");
    faults_reset();
    expect_ok(repair(&report, store, donor));
    expect_text(report, "mended|2");
    expect_ok(fixture_compare(store, "run@2", state_at(2), 2));
    close_all();
    expect_whole_and_clean("store");
}

Test(damage, verify_clears_the_mark_once_the_bytes_are_back_and_repair_rewrites_a_bad_index)
{
    save_steps(store, "run", 1, 2);
    spoil("run@1", "pack-");
    expect_error(load_step(store, "run@1", 1), CKPT_ECORRUPT, "");
    spoil("run@1", "pack-");
    fixture_flip(file_of(store, "store", "run@2", "pack-"), -10);
    expect_error(verify(&report, store, NULL), CKPT_ECORRUPT, "the pack's index");
    expect_text(take_warnings(store), "run@1 is whole again\n");
    expect_text(states(), "live; live");
    expect_ok(repair(&report, store, NULL));
    expect_text(report, "mended|2");
    expect_text(states(), "live; live");
    close_all();
    expect_whole_and_clean("store");
}

Test(damage, repair_never_calls_a_checkpoint_repaired_whose_damage_it_could_not_record)
{
    save_steps(store, "run", 1, 1);
    reopen(&store, "store");
    spoil("run@1", "pack-");
    faults_add(
        (struct fault){.ops = FAULT_PUT, .key = "log/", .times = 2, .status = CKPT_ENOSPACE});
    expect_error(verify(NULL, store, NULL), CKPT_ECORRUPT, "run@1");
    cr_assert_not_null(strstr(take_warnings(store), "could not be recorded"));
    expect_error(repair(&report, store, NULL), CKPT_ENOSPACE, "nothing was mended");
}

static int remove_first_reader(void *other, const struct fault_event *event)
{
    if (event->op != FAULT_GET || !strstr(event->key, "/pack-"))
        return CKPT_OK;
    faults_set_hook(NULL, NULL);
    return ckpt_store_remove(other, "run@1", 0);
}

Test(damage, a_bad_chunk_is_barred_although_the_checkpoint_that_led_to_it_has_gone)
{
    save_two_steps();
    fixture_flip(frozen_pack(), 100);
    donor = fixture_store("store");
    faults_set_hook(remove_first_reader, donor);
    expect_error(repair(&report, store, NULL), CKPT_ECORRUPT, "could not be mended");
    expect_text(report, "damaged|2");
}

static int sweep_between_reads(void *other, const struct fault_event *event)
{
    if (event->op != FAULT_GET || !event->after || event->bytes != sizeof(uint32_t))
        return CKPT_OK;
    faults_set_hook(NULL, NULL);
    TRY(ckpt_store_remove(other, "run@1", 0));
    return collect(NULL, other, 0);
}

Test(damage, verify_passes_over_a_pack_that_is_swept_while_it_reads_the_index)
{
    save_steps(store, "run", 1, 2);
    donor = fixture_store("store");
    faults_set_hook(sweep_between_reads, donor);
    expect_ok(verify(NULL, store, NULL));
    expect_text(states(), "removed; live");
}
