#include "engine/pipeline/to_device.h"

#include "engine/gpu/copy_batch.h"

#include <string.h>

enum {
    SLOTS = 32,
    SLOT_BYTES = 1 << 20
};

/* Each slot has an event, which marks the end of the copies from it. */
struct to_device {
    struct device_stream way;
    struct pages slots;
    pthread_mutex_t locks[SLOTS];
    atomic_size_t turns;
    atomic_bool failed; /* so a slot may be in use without its event saying so */
};

void to_device_free(struct to_device *link)
{
    if (!link)
        return;
    device_stream_close(&link->way);
    pages_free(&link->slots);
    for (size_t i = 0; i < SLOTS; i++)
        pthread_mutex_destroy(&link->locks[i]);
    mem_free(link);
}

void to_device_shelve(struct to_device *link, to_device_shelf *shelf)
{
    if (link)
        to_device_free(atomic_exchange(shelf, link));
}

static int make_ready(struct to_device *link, const struct device_context *origin,
                      int64_t timeout_ms)
{
    link->failed = false;
    TRY(device_stream_open(&link->way, origin, DEVICE_STREAM_FIRST_EVENT + SLOTS, timeout_ms));
    TRY(pages_reserve(&link->slots, (size_t)SLOTS * SLOT_BYTES));
    TRY(device_stream_pin(&link->way, &link->slots));
    return device_stream_follow(&link->way, origin->stream);
}

int to_device_begin(struct to_device **link, to_device_shelf *shelf,
                    const struct device_context *origin, int64_t timeout_ms)
{
    *link = NULL;
    if (!origin->cuda)
        return CKPT_OK;
    struct to_device *taken = atomic_exchange(shelf, NULL);
    if (!taken) {
        if (!(taken = mem_alloc(1, sizeof *taken)))
            return CKPT_ENOMEM;
        for (size_t i = 0; i < SLOTS; i++)
            pthread_mutex_init(&taken->locks[i], NULL);
    }
    *link = taken;
    return make_ready(taken, origin, timeout_ms);
}

struct delivery {
    const struct view *to;
    struct overlap *shared;
    const uint8_t *bytes;
    uint64_t first, done;
    bool more; /* `shared` has a run, or the rest of one */
};

static const uint8_t *run_bytes(const struct delivery *job)
{
    return job->bytes + (job->shared->from_local - job->first);
}

static int send_slot(struct to_device *link, size_t slot, struct delivery *job)
{
    struct overlap *shared = job->shared;
    struct copy_batch carrier = {.way = &link->way};
    uint8_t *room = link->slots.data + slot * SLOT_BYTES;
    TRY(device_stream_await(&link->way, DEVICE_STREAM_FIRST_EVENT + slot));
    for (size_t used = 0, size; job->more && used < SLOT_BYTES; used += size) {
        size = min_u64(shared->size, SLOT_BYTES - used);
        memcpy(room + used, run_bytes(job), size);
        TRY(copy_batch_write(&carrier, job->to, shared->to_local, room + used, size));
        job->done += size;
        shared->from_local += size;
        shared->to_local += size;
        shared->size -= size;
        job->more = shared->size > 0 || overlap_next(shared);
    }
    TRY(copy_batch_flush(&carrier));
    return device_stream_mark(&link->way, DEVICE_STREAM_FIRST_EVENT + slot);
}

static int send_to_device(struct to_device *link, struct delivery *job)
{
    int rc = link->way.cuda->adopt_thread(link->way.device);
    while (rc == CKPT_OK && job->more) {
        size_t slot = link->turns++ % SLOTS;
        pthread_mutex_lock(&link->locks[slot]);
        /* The thread that met the failure reports it. */
        job->more = !link->failed;
        if (job->more && (rc = send_slot(link, slot, job)) != CKPT_OK)
            link->failed = true;
        pthread_mutex_unlock(&link->locks[slot]);
    }
    return rc;
}

int to_device_deliver(struct to_device *link, const struct view *to, struct overlap *shared,
                      const uint8_t *bytes, uint64_t first, struct meter *progress)
{
    struct delivery job = {to, shared, bytes, first, 0, overlap_next(shared)};
    if (to->on_device)
        TRY(send_to_device(link, &job));
    for (; job.more; job.more = overlap_next(shared)) {
        TRY(view_write(to, shared->to_local, run_bytes(&job), shared->size));
        job.done += shared->size;
    }
    progress->done_bytes += job.done;
    return CKPT_OK;
}

int to_device_finish(struct to_device *link, int status)
{
    if (!link)
        return status;
    struct failure result = {0};
    failure_keep(&result, status);
    failure_keep(&result, link->way.cuda->adopt_thread(link->way.device));
    failure_keep(&result, device_stream_drain(&link->way));
    return failure_raise(&result);
}
