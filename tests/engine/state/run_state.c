/* A run's state under records and snapshots that no writer should make. */
#include "engine/state/run_state.h"
#include "tests/support/fixture.h"

static struct record commit_of(uint8_t id, int64_t step)
{
    struct record record = {
        .kind = RECORD_COMMIT,
        .number = (uint64_t)step,
        .description = {
            .metadata = "",
            .summary = {.step = step, .world_size = 1, .base_run = "", .attachment = ""}}};
    memset(&record.description.summary.id, id, sizeof(struct uid));
    return record;
}

static void apply(struct run_state *run, struct record record)
{
    expect_ok(run_apply(run, &record));
}

static int reload(const struct run_state *run)
{
    struct buffer bytes = {0};
    struct run_state decoded = {0};
    run_encode(&bytes, run);
    int rc = run_decode(&decoded, cursor_over(bytes.data, bytes.size));
    run_free(&decoded);
    buffer_free(&bytes);
    return rc;
}

Test(run_state, a_second_commit_of_an_id_adds_no_checkpoint)
{
    struct run_state run = {0};
    apply(&run, commit_of(1, 10));
    apply(&run, commit_of(1, 20));
    cr_assert_eq(run.checkpoints.count, 1);
    cr_assert_eq(run_last(&run, true)->summary.step, 10);
    run_free(&run);
}

Test(run_state, a_snapshot_that_has_an_id_twice_is_damaged)
{
    struct run_state run = {0};
    apply(&run, commit_of(1, 10));
    apply(&run, commit_of(2, 20));
    expect_ok(reload(&run));
    run.checkpoints.items[1].summary.id = run.checkpoints.items[0].summary.id;
    cr_assert_eq(reload(&run), CKPT_ECORRUPT);
    run_free(&run);
}
