/* A snapshot, which may be empty, and records, of either version, applied to a state. A snapshot
 * is only a short cut: taking one before any record must lead to the same state. */
#include "engine/state/refs.h"
#include "engine/state/retention.h"
#include "tests/fuzz/harness/sample.h"

static int decode_state(struct state *out, ckpt_bytes body, unsigned version)
{
    struct buffer source = {.data = fuzz_copy(body), .size = body.size};
    struct cursor in = cursor_over(source.data, source.size);
    in.version = version;
    return state_decode(out, &source, in);
}

static int reload(struct state *state)
{
    struct buffer body = {0};
    int rc = state_encode(&body, state);
    state_free(state);
    if (rc == CKPT_OK)
        require_ok(decode_state(state, (ckpt_bytes){body.data, body.size},
                                envelope_version(OBJECT_SNAPSHOT)));
    buffer_free(&body);
    return rc;
}

static void check_rewriting(const struct record *record)
{
    struct buffer once = {0}, twice = {0};
    struct record again;
    require_ok(record_encode(&once, record));
    require_ok(record_decode(&again, &once));
    require_ok(record_encode(&twice, &again));
    require(fuzz_same(&once, &twice));
    record_free(&again);
    buffer_free(&once);
    buffer_free(&twice);
}

static int apply(struct state *state, ckpt_bytes body)
{
    struct buffer object = {0};
    struct record record;
    fuzz_seal_versioned(&object, OBJECT_RECORD, body);
    int rc = record_decode(&record, &object);
    if (rc == CKPT_OK) {
        if (record.kind != RECORD_SKIPPED)
            check_rewriting(&record);
        /* The log takes a record only under its own number. */
        bool follows = record.number == state->number + 1;
        rc = follows ? state_apply(state, &record, &object) : CKPT_ECORRUPT;
    }
    record_free(&record);
    buffer_free(&object);
    return rc;
}

/* Whatever the policy, the latest checkpoint stays. */
static void judge(struct state *state, const struct run_state *run)
{
    struct retention_result result;
    struct buffer words = {0};
    require_ok(retention_evaluate(&result, state, run, NULL, clock_wall_ms()));
    const struct checkpoint_state *latest = run_last(run, true);
    VEC_EACH (decision, &result.decisions) {
        require(decision->reasons || !latest || decision->summary != &latest->summary);
        retention_explain(&words, &result, decision);
    }
    VEC_FREE(&result.decisions);
    words.size = 0;
    buffer_printf(&words, "%s@best", run->name);
    struct resolved_ref best;
    if (refs_resolve(&best, state, buffer_text(&words), 0) == CKPT_OK)
        require(best.checkpoint && best.checkpoint->state == CKPT_STATE_LIVE);
    buffer_free(&words);
}

static int replay(struct state *state, ckpt_bytes rest, bool with_snapshots)
{
    ckpt_bytes snapshot = fuzz_field(&rest);
    unsigned version = fuzz_version(OBJECT_SNAPSHOT, fuzz_byte(&snapshot));
    if (snapshot.size > 0)
        TRY(decode_state(state, snapshot, version));
    while (rest.data) {
        if (with_snapshots)
            TRY(reload(state));
        TRY(apply(state, fuzz_field(&rest)));
    }
    return state_open_all(state);
}

static bool run(ckpt_bytes input)
{
    struct state direct = {0}, reloaded = {0};
    struct buffer once = {0}, twice = {0};
    bool valid = replay(&direct, input, false) == CKPT_OK;
    if (valid) {
        require_ok(replay(&reloaded, input, true));
        require_ok(state_encode(&once, &direct));
        require_ok(state_encode(&twice, &reloaded));
        require(fuzz_same(&once, &twice));
        VEC_EACH (slot, &direct.runs)
            judge(&direct, &(*slot)->run);
    }
    state_free(&direct);
    state_free(&reloaded);
    buffer_free(&once);
    buffer_free(&twice);
    return valid;
}

const struct fuzz_target fuzz_log = {"log", sample_seed_logs, run};
