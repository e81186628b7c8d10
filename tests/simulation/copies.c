/* Copies of a store that are made file by file. */
#include "tests/simulation/actors.h"
#include "tests/simulation/operator.h"
#include "tests/simulation/recovery.h"
#include "tests/simulation/tally.h"
#include "tests/simulation/trainer.h"

#include <string.h>

static struct debts pending_by_copy;

/* Copies the file after `*last`, and moves that on. False at the end. */
static bool copy_next(struct object_key *last)
{
    const struct file *next = site_after(HOME, last->text);
    if (!next)
        return false;
    *last = next->key;
    world_trace("copy", last->text, 0);
    struct buffer bytes = {0};
    buffer_put(&bytes, next->bytes.data, next->bytes.size);
    site_put(COPY, last->text, &bytes, NULL)->rotten = next->rotten;
    return true;
}

void *act_as_copier(void *arg)
{
    (void)arg;
    actor_idle(400);
    uint64_t began_at = model_last_record(), logged_to = 0, snapshot = 0,
             pace = 4u << random_below(5);
    for (struct object_key last = {""}; copy_next(&last); actor_idle(one_in(8) ? 8 * pace : 1)) {
        logged_to = max_u64(logged_to, key_record_number(last.text));
        snapshot = max_u64(snapshot, key_snapshot_number(last.text));
    }
    pending_by_copy = debts_of(COPY);
    pending_by_copy.logged_to = logged_to;
    pending_by_copy.may_need_repair =
        snapshot > logged_to; /* which shows that records are missing */
    int order[MOST_CHECKPOINTS];
    for (int run = 0; run < RUNS; run++)
        pending_by_copy.has_begun[run] = model_list(order, model_at(logged_to), run) > 0;
    tally(LIVE_COPY, model_last_record() > began_at);
    return NULL;
}

void *act_as_heir(void *arg)
{
    (void)arg;
    recover(&pending_by_copy);
    return NULL;
}

/* A log that ends there promises no checkpoint, so nothing shows that files are yet to come. */
static bool was_emptied_at(uint64_t record_number)
{
    bool emptied = record_number >= model_checkpoint(1)->committed_at;
    for (int run = 0; run < RUNS; run++)
        emptied &= !model_resolve(model_at(record_number), (struct ref){BY_LATEST, run, 0});
    return emptied;
}

void try_half_copy(int run)
{
    site_clear(COPY);
    struct object_key last = {""}, stop = site_any(HOME, "")->key;
    while (strcmp(last.text, stop.text) < 0)
        copy_next(&last);
    ckpt_store *store = client_open(COPY, 0);
    struct trainer trainer = trainer_open(store, COPY, run, NULL);
    const struct manifest *resumed;
    int rc = trainer_resume(&resumed, &trainer, (struct ref){BY_LATEST, run, 0},
                            (struct horizon){0}, DAMAGED);
    require(rc != CKPT_OK || resumed || was_emptied_at(key_record_number(last.text)),
            "a half-copied store was taken for a new one");
    tally(HALF_COPY, rc != CKPT_OK);
    trainer_close(&trainer);
    ckpt_store_close(store);

    bool had_log = strcmp(last.text, KEY_SAVES) > 0; /* or else the resume may have forked it */
    while (copy_next(&last))
        continue;
    struct debts pending = debts_of(COPY);
    pending.may_need_repair = !had_log;
    recover(&pending);
}
