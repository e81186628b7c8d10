/* The heartbeat thread. Each beat is a new object with a time in its key, and is stored before the
 * previous one is deleted. */
#include "engine/store/heartbeat.h"

#include "engine/object/envelope.h"

static struct object_key key_of_beat(const struct heartbeat *heartbeat, int64_t wall_ms)
{
    return uid_is_set(heartbeat->reader)
               ? key_of_lease(heartbeat->save, heartbeat->reader, wall_ms + heartbeat->timeout_ms)
               : key_of_heartbeat(heartbeat->save, wall_ms);
}

static void remove_beat(const struct heartbeat *heartbeat, int64_t wall_ms)
{
    struct object_key key = key_of_beat(heartbeat, wall_ms);
    if (wall_ms != 0)
        storage_remove(heartbeat->storage, &(const char *){key.text}, 1, NULL);
}

static bool wait_for_next(struct heartbeat *heartbeat)
{
    int64_t due = clock_steady_ms() + heartbeat->timeout_ms / 4 + 1;
    pthread_mutex_lock(&heartbeat->lock);
    while (!heartbeat->stop && cond_wait_until(&heartbeat->changed, &heartbeat->lock, due))
        continue;
    pthread_mutex_unlock(&heartbeat->lock);
    return !heartbeat->stop;
}

static bool put_beat(struct heartbeat *heartbeat, int64_t wall_ms, struct buffer *object)
{
    envelope_begin(object, OBJECT_HEARTBEAT);
    bool stored =
        envelope_seal(object) == CKPT_OK &&
        storage_put(heartbeat->storage, key_of_beat(heartbeat, wall_ms).text,
                    &(ckpt_bytes){object->data, object->size}, 1, 0, &heartbeat->stop) == CKPT_OK;
    pthread_mutex_lock(&heartbeat->lock);
    heartbeat->has_tried = true;
    heartbeat->has_beaten |= stored;
    pthread_cond_broadcast(&heartbeat->changed);
    pthread_mutex_unlock(&heartbeat->lock);
    return stored;
}

static void *run_heartbeat(void *arg)
{
    struct heartbeat *heartbeat = arg;
    struct buffer object = {0};
    int64_t last = 0;
    for (bool at_once = uid_is_set(heartbeat->reader); at_once || wait_for_next(heartbeat);
         at_once = false) {
        int64_t now = clock_wall_ms();
        if (now == last || !put_beat(heartbeat, now, &object))
            continue;
        remove_beat(heartbeat, last);
        last = now;
    }
    remove_beat(heartbeat, last);
    buffer_free(&object);
    return NULL;
}

static void free_heartbeat(struct heartbeat *heartbeat)
{
    pthread_cond_destroy(&heartbeat->changed);
    pthread_mutex_destroy(&heartbeat->lock);
    heartbeat->storage = NULL;
}

int heartbeat_start(struct heartbeat *heartbeat, struct storage *storage, struct uid save,
                    struct uid reader, int64_t timeout_ms)
{
    *heartbeat = (struct heartbeat){
        .storage = storage, .save = save, .reader = reader, .timeout_ms = timeout_ms};
    pthread_mutex_init(&heartbeat->lock, NULL);
    cond_init(&heartbeat->changed);
    int rc = thread_start(&heartbeat->thread, run_heartbeat, heartbeat);
    if (rc != CKPT_OK)
        free_heartbeat(heartbeat);
    return rc;
}

bool heartbeat_await_first(struct heartbeat *heartbeat, int64_t timeout_ms)
{
    int64_t due = clock_steady_ms() + timeout_ms;
    pthread_mutex_lock(&heartbeat->lock);
    while (!heartbeat->has_tried && cond_wait_until(&heartbeat->changed, &heartbeat->lock, due))
        continue;
    bool has_beaten = heartbeat->has_beaten;
    pthread_mutex_unlock(&heartbeat->lock);
    return has_beaten;
}

void heartbeat_stop(struct heartbeat *heartbeat)
{
    if (!heartbeat->storage)
        return;
    pthread_mutex_lock(&heartbeat->lock);
    heartbeat->stop = true;
    pthread_cond_signal(&heartbeat->changed);
    pthread_mutex_unlock(&heartbeat->lock);
    pthread_join(heartbeat->thread, NULL);
    free_heartbeat(heartbeat);
}

static int note_beat(void *arg, const char *key, uint64_t size)
{
    (void)size;
    int64_t *latest = arg;
    struct save_object object = key_parse_save_object(key);
    if (object.kind == SAVE_HEARTBEAT && object.wall_ms > *latest)
        *latest = object.wall_ms;
    return CKPT_OK;
}

int heartbeat_latest(int64_t *wall_ms, struct storage *storage, struct uid save,
                     const cancel_flag *cancel)
{
    return storage_list(storage, key_in_save(save, "alive-").text, "", note_beat, wall_ms, cancel);
}
