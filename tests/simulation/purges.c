/* Purges by age, which spare neither the log nor the marker. */
#include "tests/simulation/harm.h"
#include "tests/simulation/lone_job.h"
#include "tests/simulation/operator.h"
#include "tests/simulation/recovery.h"
#include "tests/simulation/tally.h"

#include <string.h>

static void purge_before(int64_t time)
{
    model_end();
    world_trace("! purge", "", (uint64_t)time);
    tally(PURGE, true);
    struct object_key last = {""};
    for (const struct file *file; (file = site_after(HOME, last.text));) {
        last = file->key;
        if (file->put_at < time)
            site_drop(HOME, last.text);
    }
}

static struct keeping stored_policy_of(ckpt_store *store, int run)
{
    enum {
        KIND = 2,
        COUNT
    };
    struct keeping keeping = {0};
    ckpt_table *rules;
    succeeds("policy", ckpt_store_policy(&rules, store, run_names[run]), 0);
    for (size_t row = 0; row < ckpt_table_rows(rules); row++) {
        const char *kind = ckpt_table_get(rules, row, KIND)->text;
        *(strcmp(kind, "last") == 0     ? &keeping.last
          : strcmp(kind, "lowest") == 0 ? &keeping.lowest
                                        : &keeping.every) =
            ckpt_table_get(rules, row, COUNT)->integer;
    }
    ckpt_table_free(rules);
    return keeping;
}

static void save_after_purge(struct lone_job *own, bool was_wiped)
{
    const struct manifest *stored = lone_job_save(own, &own->last->bytes);
    require(manifest_is_whole(stored, HOME) || harm_touches(stored, world_now()),
            "a save was acknowledged, and needs what was purged before it began");
    tally(PURGE_UNDER_JOB, true);
    if (!was_wiped)
        return;
    struct keeping before = model_at(model_last_record())->rules[own->run];
    require(keeping_equal(stored_policy_of(own->store, own->run), before),
            "a store that was wiped under a job has lost its policy");
    tally(WIPE, !keeping_equal(before, (struct keeping){0}));
}

void *act_as_purger(void *arg)
{
    (void)arg;
    struct keeping rules = any_policy();
    struct lone_job own = lone_job_start(one_in(2) ? &rules : NULL);
    struct variants bytes = lone_job_save(&own, NULL)->request->bytes;
    bytes.era = one_in(2);
    const struct manifest *last = lone_job_save(&own, &bytes);
    world_sleep(SECOND); /* for its cleanup to end */

    bool wipes = one_in(5);
    int64_t time = wipes ? NEVER : one_in(2) ? last->request->made_at : site_any(HOME, "")->put_at;
    purge_before(time);
    require(!bytes.era || time > last->request->made_at || manifest_is_whole(last, HOME),
            "every chunk of a save had changed, and it needs an older file");
    if (wipes || one_in(2))
        save_after_purge(&own, wipes);
    lone_job_end(&own);

    struct debts pending = debts_of(HOME);
    pending.may_need_repair = true;
    pending.has_begun[!own.run] &= !wipes;
    recover(&pending);
    return NULL;
}
