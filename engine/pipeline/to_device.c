/* Writing a load's bytes to host memory directly, or to a device through pinned slots. */
#include "engine/pipeline/to_device.h"

#include "engine/gpu/copy_batch.h"

#include <string.h>

enum {
    SLOTS = 32,
    SLOT_BYTES = 1 << 20
};

/* Each slot has an event, which marks the end of the copies from it. */
struct to_device {
    struct device_stream stream;
    struct pages slots;
    pthread_mutex_t locks[SLOTS];
    atomic_size_t turns;
    atomic_bool failed; /* so a slot may be in use without its event saying so */
};

void to_device_free(struct to_device *to_device)
{
    if (!to_device)
        return;
    device_stream_close(&to_device->stream);
    pages_free(&to_device->slots);
    for (size_t i = 0; i < SLOTS; i++)
        pthread_mutex_destroy(&to_device->locks[i]);
    mem_free(to_device);
}

void to_device_shelve(struct to_device *to_device, to_device_shelf *shelf)
{
    if (to_device)
        to_device_free(atomic_exchange(shelf, to_device));
}

static int make_ready(struct to_device *to_device, const struct device_context *device_context,
                      int64_t timeout_ms)
{
    to_device->failed = false;
    TRY(device_stream_open(&to_device->stream, device_context, DEVICE_STREAM_FIRST_EVENT + SLOTS,
                           timeout_ms));
    TRY(pages_reserve(&to_device->slots, (size_t)SLOTS * SLOT_BYTES));
    device_stream_pin(&to_device->stream, &to_device->slots);
    return device_stream_follow(&to_device->stream, device_context->stream);
}

int to_device_begin(struct to_device **to_device, to_device_shelf *shelf,
                    const struct device_context *device_context, int64_t timeout_ms)
{
    *to_device = NULL;
    if (!device_context->cuda)
        return CKPT_OK;
    struct to_device *taken = atomic_exchange(shelf, NULL);
    if (!taken) {
        if (!(taken = mem_alloc(1, sizeof *taken)))
            return CKPT_ENOMEM;
        for (size_t i = 0; i < SLOTS; i++)
            pthread_mutex_init(&taken->locks[i], NULL);
    }
    *to_device = taken;
    return make_ready(taken, device_context, timeout_ms);
}

struct delivery {
    const struct view *to;
    struct overlap *overlap;
    const uint8_t *bytes;
    uint64_t first, done;
    bool more; /* `overlap` has a run, or the rest of one */
};

static const uint8_t *run_bytes(const struct delivery *delivery)
{
    return delivery->bytes + (delivery->overlap->from_local - delivery->first);
}

static int send_slot(struct to_device *to_device, size_t slot, struct delivery *delivery)
{
    struct overlap *overlap = delivery->overlap;
    struct copy_batch batch = {.stream = &to_device->stream};
    uint8_t *room = to_device->slots.data + slot * SLOT_BYTES;
    TRY(device_stream_await(&to_device->stream, DEVICE_STREAM_FIRST_EVENT + slot));
    for (size_t used = 0, size; delivery->more && used < SLOT_BYTES; used += size) {
        size = min_u64(overlap->size, SLOT_BYTES - used);
        memcpy(room + used, run_bytes(delivery), size);
        TRY(copy_batch_write(&batch, delivery->to, overlap->to_local, room + used, size));
        delivery->done += size;
        overlap->from_local += size;
        overlap->to_local += size;
        overlap->size -= size;
        delivery->more = overlap->size > 0 || overlap_next(overlap);
    }
    TRY(copy_batch_flush(&batch));
    return device_stream_mark(&to_device->stream, DEVICE_STREAM_FIRST_EVENT + slot);
}

static int send_to_device(struct to_device *to_device, struct delivery *delivery)
{
    int rc = to_device->stream.cuda->adopt_thread(to_device->stream.device);
    while (rc == CKPT_OK && delivery->more) {
        size_t slot = to_device->turns++ % SLOTS;
        pthread_mutex_lock(&to_device->locks[slot]);
        /* The thread that met the failure reports it. */
        delivery->more = !to_device->failed;
        if (delivery->more && (rc = send_slot(to_device, slot, delivery)) != CKPT_OK)
            to_device->failed = true;
        pthread_mutex_unlock(&to_device->locks[slot]);
    }
    return rc;
}

int deliver_overlap(struct to_device *to_device, const struct view *to, struct overlap *overlap,
                    const uint8_t *bytes, uint64_t first, struct meter *meter)
{
    struct delivery delivery = {to, overlap, bytes, first, 0, overlap_next(overlap)};
    if (to->on_device)
        TRY(send_to_device(to_device, &delivery));
    for (; delivery.more; delivery.more = overlap_next(overlap)) {
        TRY(view_write(to, overlap->to_local, run_bytes(&delivery), overlap->size));
        delivery.done += overlap->size;
    }
    meter->done_bytes += delivery.done;
    return CKPT_OK;
}

/* The runs are of one chunk, which fits in a slot. */
static int fetch_slot(struct to_device *to_device, size_t slot, const struct view *from,
                      struct overlap overlap, uint8_t *bytes, uint64_t first)
{
    struct copy_batch batch = {.stream = &to_device->stream};
    uint8_t *room = to_device->slots.data + slot * SLOT_BYTES, *next = room;
    for (struct overlap run = overlap; overlap_next(&run); next += run.size)
        TRY(copy_batch_read(&batch, from, run.to_local, next, run.size));
    TRY(copy_batch_flush(&batch));
    TRY(device_stream_mark(&to_device->stream, DEVICE_STREAM_FIRST_EVENT + slot));
    TRY(device_stream_await(&to_device->stream, DEVICE_STREAM_FIRST_EVENT + slot));
    for (; overlap_next(&overlap); room += overlap.size)
        memcpy(bytes + (overlap.from_local - first), room, overlap.size);
    return CKPT_OK;
}

int gather_overlap(struct to_device *to_device, const struct view *from, struct overlap overlap,
                   uint8_t *bytes, uint64_t first)
{
    while (!from->on_device && overlap_next(&overlap))
        TRY(view_read(from, overlap.to_local, bytes + (overlap.from_local - first), overlap.size));
    if (!from->on_device)
        return CKPT_OK;
    TRY(to_device->stream.cuda->adopt_thread(to_device->stream.device));
    size_t slot = to_device->turns++ % SLOTS;
    pthread_mutex_lock(&to_device->locks[slot]);
    int rc = to_device->failed ? CKPT_OK : fetch_slot(to_device, slot, from, overlap, bytes, first);
    if (rc != CKPT_OK)
        to_device->failed = true;
    pthread_mutex_unlock(&to_device->locks[slot]);
    return rc;
}

int to_device_finish(struct to_device *to_device, int status)
{
    if (!to_device)
        return status;
    struct failure result = {0};
    failure_keep(&result, status);
    failure_keep(&result, to_device->stream.cuda->adopt_thread(to_device->stream.device));
    failure_keep(&result, device_stream_drain(&to_device->stream));
    return failure_raise(&result);
}
