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
    struct storage *io;
    const cancel_flag *cancel;
    VEC(struct pending_object *) objects;
    uint64_t held_bytes;
    size_t upload_count;
    struct arena memory;

    struct worker_pool senders; /* whose lock guards the rest, and the parts */
    struct part *first, *last;
    uint64_t unsent_bytes;
};

int uploader_new(struct uploader **out, struct storage *io, const cancel_flag *cancel)
{
    struct uploader *self = *out = mem_alloc(1, sizeof *self);
    if (!self)
        return CKPT_ENOMEM;
    self->io = io;
    self->cancel = cancel;
    worker_pool_init(&self->senders);
    return CKPT_OK;
}

int uploader_add(struct pending_object **out, struct uploader *self, const char *key, uint64_t size)
{
    const char *address = storage_traits(self->io)->address;
    struct pending_object *object = *out = arena_alloc(&self->memory, 1, sizeof *object);
    if (!object)
        return CKPT_ENOMEM;
    *object = (struct pending_object){.key = key,
                                      .size = size,
                                      .part_size = storage_upload_part_size(size),
                                      .held = size <= SMALL_OBJECT_BYTES &&
                                              self->held_bytes + size <= ALL_SMALL_BYTES};
    if (object->part_size > LARGEST_PART_BYTES)
        return fail(CKPT_ELIMIT, "%s/%s is past the limit of 1.3 TB for one object: export shards",
                    address, key);
    if (!object->held && ++self->upload_count > MOST_UPLOADS)
        return fail(CKPT_ELIMIT,
                    "%s/%s is past the limit of %d uploads at once: export to a local folder",
                    address, key, MOST_UPLOADS);
    self->held_bytes += object->held ? size : 0;
    object->part_count = (uint32_t)(round_up(size, object->part_size) / object->part_size);
    object->parts = arena_alloc(&self->memory, object->part_count, sizeof *object->parts);
    if (!object->parts)
        return CKPT_ENOMEM;
    for (uint32_t i = 0; i < object->part_count; i++)
        object->parts[i] = (struct part){
            .object = object, .size = min_u64(object->part_size, size - i * object->part_size)};
    pthread_mutex_init(&object->beginning, NULL);
    return VEC_PUSH(&self->objects, object);
}

bool uploader_is_multipart(const struct pending_object *object)
{
    return !object->held;
}

static int send_part(struct uploader *self, const struct part *full)
{
    struct pending_object *object = full->object;
    pthread_mutex_lock(&object->beginning);
    int rc = object->upload ? CKPT_OK
                            : storage_upload_begin(&object->upload, self->io, object->key,
                                                   &self->senders.stop);
    pthread_mutex_unlock(&object->beginning);
    TRY(rc);
    return storage_upload_part(object->upload, (uint32_t)(full - object->parts),
                               &(ckpt_bytes){full->bytes, full->size}, 1, &self->senders.stop);
}

static void *run_sender(void *arg)
{
    struct uploader *self = arg;
    pthread_mutex_lock(&self->senders.lock);
    while (worker_pool_is_running(&self->senders)) {
        struct part *full = self->first;
        if (!full) {
            pthread_cond_wait(&self->senders.changed, &self->senders.lock);
            continue;
        }
        self->first = full->next;
        pthread_mutex_unlock(&self->senders.lock);
        int rc = send_part(self, full);
        mem_free(full->bytes);
        pthread_mutex_lock(&self->senders.lock);
        full->bytes = NULL;
        self->unsent_bytes -= full->size;
        failure_keep(&self->senders.first_failure, rc);
        pthread_cond_broadcast(&self->senders.changed);
    }
    pthread_mutex_unlock(&self->senders.lock);
    return NULL;
}

/* With the lock. */
static int await_unsent(struct uploader *self, uint64_t most_bytes)
{
    for (;;) {
        TRY(worker_pool_check(&self->senders, self->cancel));
        if (self->unsent_bytes <= most_bytes)
            return CKPT_OK;
        worker_pool_wait(&self->senders);
    }
}

/* With the lock. */
static int enqueue(struct uploader *self, struct part *full)
{
    TRY(await_unsent(self, QUEUE_BYTES - full->size));
    uint64_t wanted = min_u64(storage_traits(self->io)->concurrency, MOST_TRANSFERS);
    TRY(worker_pool_add(&self->senders, wanted, run_sender, self));
    *(self->first ? &self->last->next : &self->first) = full;
    self->last = full;
    self->unsent_bytes += full->size;
    pthread_cond_broadcast(&self->senders.changed);
    return CKPT_OK;
}

static int fill(struct uploader *self, struct part *to, uint64_t offset, const void *bytes,
                size_t size)
{
    pthread_mutex_lock(&self->senders.lock);
    if (!to->bytes)
        to->bytes = mem_resize(NULL, to->size);
    uint8_t *room = to->bytes;
    pthread_mutex_unlock(&self->senders.lock);
    if (!room)
        return CKPT_ENOMEM;
    memcpy(room + offset, bytes, size);
    pthread_mutex_lock(&self->senders.lock);
    to->filled += size;
    int rc = to->filled == to->size && !to->object->held ? enqueue(self, to) : CKPT_OK;
    pthread_mutex_unlock(&self->senders.lock);
    return rc;
}

int uploader_write(struct uploader *self, struct pending_object *object, uint64_t offset,
                   const void *bytes, size_t size)
{
    for (size_t done = 0, step; done < size; done += step) {
        struct part *to = &object->parts[(offset + done) / object->part_size];
        uint64_t within = (offset + done) % object->part_size;
        step = min_u64(size - done, to->size - within);
        TRY(fill(self, to, within, (const uint8_t *)bytes + done, step));
    }
    return CKPT_OK;
}

int uploader_drain(struct uploader *self)
{
    pthread_mutex_lock(&self->senders.lock);
    int rc = await_unsent(self, 0);
    pthread_mutex_unlock(&self->senders.lock);
    return rc;
}

/* Not cancelled: a request that was cut off could make an object that nobody would remove. */
int uploader_finish(struct uploader *self, struct pending_object *object, unsigned flags)
{
    for (uint32_t i = 0; i < object->part_count; i++)
        if (object->parts[i].filled != object->parts[i].size)
            return fail(CKPT_EINVAL, "part %" PRIu32 " of %s was not filled", i, object->key);
    if (!object->held)
        return storage_upload_finish(object->upload, object->part_count, flags, NULL);
    ckpt_bytes whole = {object->size ? object->parts->bytes : (const uint8_t *)"", object->size};
    return storage_put(self->io, object->key, &whole, 1, flags, NULL);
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

void uploader_free(struct uploader *self)
{
    if (!self)
        return;
    worker_pool_end(&self->senders);
    parallel_for(self->objects.count, self->senders.count + 1, free_object, self);
    VEC_FREE(&self->objects);
    arena_free(&self->memory);
    mem_free(self);
}
