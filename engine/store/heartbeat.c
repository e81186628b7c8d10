#include "engine/store/heartbeat.h"

#include "engine/object/envelope.h"

static struct object_key key_of_beat(const struct heartbeat *beat, int64_t wall_ms)
{
    return uid_is_set(beat->reader)
               ? key_of_lease(beat->save, beat->reader, wall_ms + beat->lease_ms)
               : key_of_heartbeat(beat->save, wall_ms);
}

static void remove_beat(const struct heartbeat *beat, int64_t wall_ms)
{
    struct object_key key = key_of_beat(beat, wall_ms);
    if (wall_ms != 0)
        storage_remove(beat->io, &(const char *){key.text}, 1, NULL);
}

static bool wait_for_next(struct heartbeat *beat)
{
    int64_t due = clock_steady_ms() + beat->lease_ms / 4 + 1;
    pthread_mutex_lock(&beat->lock);
    while (!beat->stop && cond_wait_until(&beat->changed, &beat->lock, due))
        continue;
    pthread_mutex_unlock(&beat->lock);
    return !beat->stop;
}

static bool put_beat(struct heartbeat *beat, int64_t wall_ms, struct buffer *object)
{
    envelope_begin(object, OBJECT_HEARTBEAT);
    bool stored =
        envelope_seal(object) == CKPT_OK &&
        storage_put(beat->io, key_of_beat(beat, wall_ms).text,
                    &(ckpt_bytes){object->data, object->size}, 1, 0, &beat->stop) == CKPT_OK;
    pthread_mutex_lock(&beat->lock);
    beat->has_tried = true;
    beat->has_beaten |= stored;
    pthread_cond_broadcast(&beat->changed);
    pthread_mutex_unlock(&beat->lock);
    return stored;
}

static void *run_heartbeat(void *arg)
{
    struct heartbeat *beat = arg;
    struct buffer object = {0};
    int64_t last = 0;
    for (bool at_once = uid_is_set(beat->reader); at_once || wait_for_next(beat); at_once = false) {
        int64_t now = clock_wall_ms();
        if (now == last || !put_beat(beat, now, &object))
            continue;
        remove_beat(beat, last);
        last = now;
    }
    remove_beat(beat, last);
    buffer_free(&object);
    return NULL;
}

static void free_heartbeat(struct heartbeat *beat)
{
    pthread_cond_destroy(&beat->changed);
    pthread_mutex_destroy(&beat->lock);
    beat->io = NULL;
}

int heartbeat_start(struct heartbeat *beat, struct storage *io, struct uid save, struct uid reader,
                    int64_t lease_ms)
{
    *beat = (struct heartbeat){.io = io, .save = save, .reader = reader, .lease_ms = lease_ms};
    pthread_mutex_init(&beat->lock, NULL);
    cond_init(&beat->changed);
    int rc = thread_start(&beat->thread, run_heartbeat, beat);
    if (rc != CKPT_OK)
        free_heartbeat(beat);
    return rc;
}

bool heartbeat_await_first(struct heartbeat *beat, int64_t timeout_ms)
{
    int64_t due = clock_steady_ms() + timeout_ms;
    pthread_mutex_lock(&beat->lock);
    while (!beat->has_tried && cond_wait_until(&beat->changed, &beat->lock, due))
        continue;
    bool has_beaten = beat->has_beaten;
    pthread_mutex_unlock(&beat->lock);
    return has_beaten;
}

void heartbeat_stop(struct heartbeat *beat)
{
    if (!beat->io)
        return;
    pthread_mutex_lock(&beat->lock);
    beat->stop = true;
    pthread_cond_signal(&beat->changed);
    pthread_mutex_unlock(&beat->lock);
    pthread_join(beat->thread, NULL);
    free_heartbeat(beat);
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

int heartbeat_latest(int64_t *wall_ms, struct storage *io, struct uid save,
                     const cancel_flag *cancel)
{
    return storage_list(io, key_in_save(save, "alive-").text, "", note_beat, wall_ms, cancel);
}
