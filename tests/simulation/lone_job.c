#include "tests/simulation/lone_job.h"

#include "tests/simulation/harm.h"
#include "tests/simulation/operator.h"
#include "tests/simulation/tally.h"

struct lone_job lone_job_start(const struct keeping *rules)
{
    struct lone_job job = {.store = client_open(HOME, 0), .run = one_in(4)};
    job.trainer = trainer_open(job.store, HOME, job.run, rules);
    const struct manifest *resumed;
    job.overwrites = trainer_resume(&resumed, &job.trainer, (struct ref){BY_LATEST, job.run, 0},
                                    client_horizon(), 0) != CKPT_OK;
    job.last = resumed ? resumed->request : NULL;
    return job;
}

/* A save that finds a loss too late fails, and the next may not. */
const struct manifest *lone_job_save(struct lone_job *own, const struct variants *bytes)
{
    for (int attempt = 0; attempt < 2; attempt++) {
        struct request *request = request_to_save(own->run, own->last);
        request->bytes = bytes ? *bytes : request->bytes;
        request->force = own->overwrites;
        if (trainer_save(&own->trainer, request, 0)) {
            own->last = request;
            own->overwrites = false;
            return ledger_of_request(request);
        }
    }
    violation("one loss failed two saves");
}

void lone_job_end(struct lone_job *own)
{
    trainer_close(&own->trainer);
    ckpt_store_close(own->store);
}

static void outlive_rot(struct lone_job *own)
{
    const struct manifest *stored = lone_job_save(own, &own->last->bytes);
    const struct extent *victim = &stored->chunks[random_below(stored->chunk_count)];
    if (uid_equal(victim->start.pack.save, stored->save) ||
        !harm_rot((struct location){victim->start.pack, victim->start.offset + victim->size / 2}))
        return;
    while (harm_breaks(stored, NEVER))
        stored = lone_job_save(own, &own->last->bytes);
    check_loads_as(own->store, address_of(own->last->target), stored);
    tally(ROT_OUTLIVED, true);
}

/* With a policy that keeps little, its saves remove the checkpoint that is open. */
static void outlive_rotation(struct lone_job *own)
{
    struct horizon since = client_horizon();
    ckpt_checkpoint *checkpoint;
    succeeds("open",
             ckpt_checkpoint_open(&checkpoint, own->store, address_of(own->last->target).text), 0);
    for (int left = 3; left > 0; left--)
        lone_job_save(own, NULL);
    check_opened(checkpoint, since);
    ckpt_checkpoint_close(checkpoint);
}

void *act_as_last_job(void *arg)
{
    (void)arg;
    bool is_long = one_in(4);
    struct lone_job own = lone_job_start(is_long ? &(struct keeping){.last = 2} : NULL);
    lone_job_save(&own, NULL);
    if (is_long)
        (one_in(3) ? outlive_rotation : outlive_rot)(&own);
    lone_job_end(&own);
    if (!is_long && one_in(4))
        try_half_copy(own.run);
    return NULL;
}
