/* Memory is the parts that are being filled, which the writer's window bounds, plus the queue, the
 * small objects, and the backend's own note of each open upload. */
#include "engine/files/uploader.h"

#include "base/pool.h"

#include <inttypes.h>
#include <string.h>

enum {
    QUEUE_BYTES = 192 << 20,
    LARGEST_PART_BYTES = 128 << 20,
    SMALL_OBJECT_BYTES = 1 << 20,
    ALL_SMALL_BYTES = 96 << 20,
    MOST_UPLOADS = 2000
};

struct part {
    struct pending_object *object;
    uint8_t *bytes;
    uint64_t size, filled;
    struct part *next; /* in the queue */
};

struct pending_object {
    const char *key;
    uint64_t size, part_size;
    struct part *parts;
    uint32_t part_count;
    bool held;                 /* in memory until it is finished */
    pthread_mutex_t beginning; /* guards `upload` while parts are sent */
    struct storage_upload *upload;
};

struct uploader {
    struct storage *storage;
    const cancel_flag *cancel;
    VEC(struct pending_object *) objects;
    uint64_t held_bytes;
    size_t upload_count;
    struct arena arena;

    struct worker_pool senders; /* whose lock guards the rest, and the parts */
    struct part *first, *last;
    uint64_t unsent_bytes;
};

int uploader_new(struct uploader **out, struct storage *storage, const cancel_flag *cancel)
{
    struct uploader *uploader = *out = mem_alloc(1, sizeof *uploader);
    if (!uploader)
        return CKPT_ENOMEM;
    uploader->storage = storage;
    uploader->cancel = cancel;
    worker_pool_init(&uploader->senders);
    return CKPT_OK;
}

int uploader_add(struct pending_object **out, struct uploader *uploader, const char *key,
                 uint64_t size)
{
    const char *address = storage_traits(uploader->storage)->address;
    struct pending_object *object = *out = arena_alloc(&uploader->arena, 1, sizeof *object);
    if (!object)
        return CKPT_ENOMEM;
    *object = (struct pending_object){.key = key,
                                      .size = size,
                                      .part_size = storage_upload_part_size(size),
                                      .held = size <= SMALL_OBJECT_BYTES &&
                                              uploader->held_bytes + size <= ALL_SMALL_BYTES};
    if (object->part_size > LARGEST_PART_BYTES)
        return fail(CKPT_ELIMIT, "%s/%s is past the limit of 1.3 TB for one object: export shards",
                    address, key);
    if (!object->held && ++uploader->upload_count > MOST_UPLOADS)
        return fail(CKPT_ELIMIT,
                    "%s/%s is past the limit of %d uploads at once: export to a local folder",
                    address, key, MOST_UPLOADS);
    uploader->held_bytes += object->held ? size : 0;
    object->part_count = (uint32_t)(round_up(size, object->part_size) / object->part_size);
    object->parts = arena_alloc(&uploader->arena, object->part_count, sizeof *object->parts);
    if (!object->parts)
        return CKPT_ENOMEM;
    for (uint32_t i = 0; i < object->part_count; i++)
        object->parts[i] = (struct part){
            .object = object, .size = min_u64(object->part_size, size - i * object->part_size)};
    pthread_mutex_init(&object->beginning, NULL);
    return VEC_PUSH(&uploader->objects, object);
}

bool uploader_is_multipart(const struct pending_object *object)
{
    return !object->held;
}

static int send_part(struct uploader *uploader, const struct part *full)
{
    struct pending_object *object = full->object;
    pthread_mutex_lock(&object->beginning);
    int rc = object->upload ? CKPT_OK
                            : storage_upload_begin(&object->upload, uploader->storage, object->key,
                                                   &uploader->senders.stop);
    pthread_mutex_unlock(&object->beginning);
    TRY(rc);
    return storage_upload_part(object->upload, (uint32_t)(full - object->parts),
                               &(ckpt_bytes){full->bytes, full->size}, 1, &uploader->senders.stop);
}

static void *run_sender(void *arg)
{
    struct uploader *uploader = arg;
    pthread_mutex_lock(&uploader->senders.lock);
    while (worker_pool_is_running(&uploader->senders)) {
        struct part *full = uploader->first;
        if (!full) {
            pthread_cond_wait(&uploader->senders.changed, &uploader->senders.lock);
            continue;
        }
        uploader->first = full->next;
        pthread_mutex_unlock(&uploader->senders.lock);
        int rc = send_part(uploader, full);
        mem_free(full->bytes);
        pthread_mutex_lock(&uploader->senders.lock);
        full->bytes = NULL;
        uploader->unsent_bytes -= full->size;
        failure_keep(&uploader->senders.first_failure, rc);
        pthread_cond_broadcast(&uploader->senders.changed);
    }
    pthread_mutex_unlock(&uploader->senders.lock);
    return NULL;
}

/* With the lock. */
static int await_unsent(struct uploader *uploader, uint64_t most_bytes)
{
    for (;;) {
        TRY(worker_pool_check(&uploader->senders, uploader->cancel));
        if (uploader->unsent_bytes <= most_bytes)
            return CKPT_OK;
        worker_pool_wait(&uploader->senders);
    }
}

/* With the lock. */
static int enqueue(struct uploader *uploader, struct part *full)
{
    TRY(await_unsent(uploader, QUEUE_BYTES - full->size));
    uint64_t wanted = min_u64(storage_traits(uploader->storage)->concurrency, MOST_TRANSFERS);
    TRY(worker_pool_add(&uploader->senders, wanted, run_sender, uploader));
    *(uploader->first ? &uploader->last->next : &uploader->first) = full;
    uploader->last = full;
    uploader->unsent_bytes += full->size;
    pthread_cond_broadcast(&uploader->senders.changed);
    return CKPT_OK;
}

static int fill(struct uploader *uploader, struct part *to, uint64_t offset, const void *bytes,
                size_t size)
{
    pthread_mutex_lock(&uploader->senders.lock);
    if (!to->bytes)
        to->bytes = mem_resize(NULL, to->size);
    uint8_t *room = to->bytes;
    pthread_mutex_unlock(&uploader->senders.lock);
    if (!room)
        return CKPT_ENOMEM;
    memcpy(room + offset, bytes, size);
    pthread_mutex_lock(&uploader->senders.lock);
    to->filled += size;
    int rc = to->filled == to->size && !to->object->held ? enqueue(uploader, to) : CKPT_OK;
    pthread_mutex_unlock(&uploader->senders.lock);
    return rc;
}

int uploader_write(struct uploader *uploader, struct pending_object *object, uint64_t offset,
                   const void *bytes, size_t size)
{
    for (size_t done = 0, step; done < size; done += step) {
        struct part *to = &object->parts[(offset + done) / object->part_size];
        uint64_t within = (offset + done) % object->part_size;
        step = min_u64(size - done, to->size - within);
        TRY(fill(uploader, to, within, (const uint8_t *)bytes + done, step));
    }
    return CKPT_OK;
}

int uploader_drain(struct uploader *uploader)
{
    pthread_mutex_lock(&uploader->senders.lock);
    int rc = await_unsent(uploader, 0);
    pthread_mutex_unlock(&uploader->senders.lock);
    return rc;
}

/* Not cancelled: a request that was cut off could make an object that nobody would remove. */
int uploader_finish(struct uploader *uploader, struct pending_object *object, unsigned flags)
{
    for (uint32_t i = 0; i < object->part_count; i++)
        if (object->parts[i].filled != object->parts[i].size)
            return fail(CKPT_EINVAL, "part %" PRIu32 " of %s was not filled", i, object->key);
    if (!object->held)
        return storage_upload_finish(object->upload, object->part_count, flags, NULL);
    ckpt_bytes whole = {object->size ? object->parts->bytes : (const uint8_t *)"", object->size};
    return storage_put(uploader->storage, object->key, &whole, 1, flags, NULL);
}

static int free_object(void *arg, unsigned worker, size_t index)
{
    (void)worker;
    struct pending_object *object = ((struct uploader *)arg)->objects.items[index];
    storage_upload_close(object->upload);
    for (uint32_t i = 0; i < object->part_count; i++)
        mem_free(object->parts[i].bytes);
    pthread_mutex_destroy(&object->beginning);
    return CKPT_OK;
}

void uploader_free(struct uploader *uploader)
{
    if (!uploader)
        return;
    worker_pool_end(&uploader->senders);
    parallel_for(uploader->objects.count, uploader->senders.count + 1, free_object, uploader);
    VEC_FREE(&uploader->objects);
    arena_free(&uploader->arena);
    mem_free(uploader);
}
